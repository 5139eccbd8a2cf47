"""Runs an operator of seqkern.distributed on slices of NumPy arrays, and checks the whole against a reference."""

import contextlib
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import seqkern.distributed as skd
from seqkern._torch.tensors import as_tensor
from support.accuracy import accumulator, assert_close, normal, tolerance_of

WHOLE = ("distance_bias", "sinks")  # Each rank has all of these, and a share of their gradients.


def positions(lengths, layout="contiguous"):
    """Each rank's tokens, by dealing the sequence out as the documentation says."""
    ranks = np.arange(len(lengths))
    if layout == "contiguous":
        owners = ranks.repeat(lengths)
    else:
        late = np.array(lengths) // 2
        owners = np.concatenate([ranks.repeat(lengths - late), ranks.repeat(late)[::-1]])
    return [np.flatnonzero(owners == rank) for rank in ranks]


def random_lengths(rng, total, size):
    return np.diff([0, *np.sort(rng.integers(0, total + 1, size - 1)), total]).tolist()


def differentiate(group, operator, slices, device, options):
    """On a rank: gives the results and gradients of its slices, by name, in float64."""
    own = {name: as_tensor(parts[group.rank()]).to(device) for name, parts in slices.items()}
    seeds = {name: own.pop(f"d{name}") for name in ("out", "lse") if f"d{name}" in own}
    frozen = ("mask", "is_global", *options.pop("frozen", ()))
    inputs = {name: tensor.requires_grad_() for name, tensor in own.items() if name not in frozen}
    out, lse = getattr(skd, operator)(**own, group=group, return_lse=True, **options)
    assert (out.dtype, out.device) == (own["q"].dtype, own["q"].device)
    assert lse.dtype == torch.promote_types(out.dtype, torch.float32)
    results = {"out": out, "lse": lse}
    gradients = torch.autograd.grad([results[name] for name in seeds], list(inputs.values()), list(seeds.values()))
    results |= zip(inputs, gradients, strict=True)
    return {name: tensor.detach().cpu().double().numpy() for name, tensor in results.items()}


def cut(array, places):
    return [array.take(tokens, axis=1 if array.ndim == 2 else 2) for tokens in places]


def check_slices(ranks, operator, arrays, reference, rows, keys, device, options, seeds=("dout", "dlse")):
    """Compares what the ranks find with `reference`. `rows` and `keys` list each rank's tokens."""
    dtype, rng = arrays["q"].dtype, np.random.default_rng(1)
    dout, dlse = normal(rng, reference.out.shape, dtype), normal(rng, reference.lse.shape, accumulator(dtype))
    given = {name: array for name, array in (("dout", dout), ("dlse", dlse)) if name in seeds}
    places = {name: keys if name in ("k", "v") else rows for name in (*arrays, *given, "out", "lse")}
    slices = {name: [x] * len(rows) if name in WHOLE else cut(x, places[name]) for name, x in (arrays | given).items()}
    found = ranks.run(len(rows), differentiate, operator, slices, device, options)

    expected = {"out": reference.out, "lse": reference.lse}
    expected |= reference.gradients(given.get("dout", np.zeros_like(dout)), given.get("dlse"))
    assert set(found[0]) == set(expected) - set(options.get("frozen", ()))
    for name in found[0]:
        parts, order = [results[name] for results in found], np.argsort(np.concatenate(places[name]))
        whole = sum(parts) if name in WHOLE else np.concatenate(parts, 2)[:, :, order]
        assert_close(name, whole, expected[name], tolerance_of(name, dtype))


@contextlib.contextmanager
def traffic():
    """On a rank: gives a list that receives the bytes of each message sent and of each collective's input."""
    sizes = []

    def watched(name, measure):
        original = getattr(dist, name)

        def function(*arguments):
            sizes.extend(measure(*arguments))
            return original(*arguments)

        return mock.patch.object(dist, name, function)

    with (
        watched("batch_isend_irecv", lambda batch: [each.tensor.nbytes for each in batch if each.op is dist.isend]),
        watched("all_reduce", lambda tensor, *_: [tensor.nbytes]),
        watched("all_gather", lambda _, tensor, *__: [tensor.nbytes]),
    ):
        yield sizes
