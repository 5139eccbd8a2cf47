"""One attention call with its backward, and the comparison of both with the reference."""

from functools import cached_property

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import (
    F32,
    accumulator,
    assert_all,
    lse_mismatch,
    mismatch,
    normal,
    relative_error,
    tolerance_of,
)
from support.attention_reference import Attention
from support.layouts import blank, describe, lay_out
from support.reuse import reused


def random_qkv(dtype, *, batch=2, heads=2, kv_heads=None, queries=70, keys=150, channels=64, value_channels=None):
    rng = np.random.default_rng([batch, heads, queries, keys, channels])
    kv_shape = (batch, heads if kv_heads is None else kv_heads, keys)
    return (
        normal(rng, (batch, heads, queries, channels), dtype),
        normal(rng, (*kv_shape, channels), dtype),
        normal(rng, (*kv_shape, channels if value_channels is None else value_channels), dtype),
    )


def as_tensor(array):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


@reused(2)
def unseen_keys(reference, q, k, v, options):
    """Marks the rows of k and v that no query sees. q, k and v need no channels."""
    hiding = {name: value for name, value in options.items() if name not in ("scale", "softcap", "dropout")}
    return reference(q, k, v, **hiding).unseen


@reused(2)
def _by_formula(reference, qkv, options, incoming, wanted):
    found = reference(*qkv, **options)
    gradients = found.gradients(*incoming) if wanted else {}
    return {"out": found.out, "lse": found.lse} | {f"d{name}": gradients[name] for name in wanted}


# How the backward gets its `out`: in q's type, in f32, or with the remainder that autograd keeps.
ROUTES = ("rounded", "f32", "autograd")


class Problem:
    """`layout` is that of out, and of the dout, lse and dlse that the backward reads.

    `route` is one of ROUTES. A problem that `is_hard` may err three times as much as the plain formula does on it.
    """

    operators = (sk.attention, sk.attention_backward)
    reference = Attention

    def __init__(
        self,
        q,
        k,
        v,
        *,
        with_dlse=False,
        wanted=None,
        deterministic=False,
        layout="dense",
        route="rounded",
        is_hard=False,
        **options,
    ):
        self.q, self.k, self.v = q, k, v
        self.options = options
        self.layout = layout
        self.route = route if q.itemsize == 2 else "rounded"
        self.is_hard = is_hard
        rng = np.random.default_rng(q.shape)
        self.dout = lay_out(normal(rng, (*q.shape[:3], v.shape[3]), q.dtype), layout)
        self.dlse = lay_out(normal(rng, q.shape[:3], accumulator(q.dtype)), layout) if with_dlse else None
        self.wanted = wanted or tuple(self.differentiable)
        self.deterministic = deterministic

    @property
    def differentiable(self):
        """The inputs that have a gradient, by name."""
        given = {name: self.options.get(name) for name in ("mask", "distance_bias", "sinks")}
        floating = {name: x for name, x in given.items() if isinstance(x, np.ndarray) and x.dtype != bool}
        return {"q": self.q, "k": self.k, "v": self.v} | floating

    @property
    def has_backward(self):
        return self.k.itemsize > 1

    @property
    def unseen(self):
        return unseen_keys(self.reference, self.q[..., :0], self.k[..., :0], self.v[..., :0], self.options)

    def __repr__(self):
        arguments = {"q": self.q, "k": self.k, "v": self.v, **self.options, "dout": self.dout, "dlse": self.dlse}
        arguments |= {"wanted": self.wanted, "deterministic": self.deterministic, "route": self.route}
        return "\n".join(f"  {name} = {describe(value)}" for name, value in arguments.items())

    @cached_property
    def expected(self):
        return self.by_formula(rounded=False)

    @cached_property
    def errors_of_the_formula(self):
        return {
            name: relative_error(found, self.expected[name]) for name, found in self.by_formula(rounded=True).items()
        }

    def by_formula(self, rounded):
        options, wanted = self.options | {"rounded": rounded}, self.wanted if self.has_backward else ()
        return _by_formula(self.reference, (self.q, self.k, self.v), options, (self.dout, self.dlse), wanted)

    def forward(self, target):
        out = blank(self.dout.shape, F32 if self.route == "f32" else self.q.dtype, self.layout)
        returned, lse = target.call(self.operators[0], self.q, self.k, self.v, out=out, return_lse=True, **self.options)
        assert returned is out
        assert lse.dtype == accumulator(self.q.dtype)
        return {"out": out, "lse": lse}

    def backward(self, target, out, lse):
        arrays = (self.dout, self.q, self.k, self.v, out, lay_out(lse, self.layout))
        options = {"dlse": self.dlse, "wanted": self.wanted, "deterministic": self.deterministic, **self.options}
        gradients = target.call(self.operators[1], *arrays, **options)
        for name, gradient in gradients._asdict().items():
            assert gradient.dtype == self.differentiable[name].dtype if name in self.wanted else gradient is None, name
        return {f"d{name}": getattr(gradients, name) for name in self.wanted}

    def run(self, target):
        """By name: out, lse, and the wanted gradients (dq, dk and so on)."""
        if not self.has_backward:
            return self.forward(target)
        if self.route == "autograd":
            return self._through_autograd(target)
        results = self.forward(target)
        return results | self.backward(target, **results)

    def _through_autograd(self, target):
        torch = pytest.importorskip("torch")

        def array(tensor):
            return tensor.detach().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))

        inputs = {name: as_tensor(x).requires_grad_(name in self.wanted) for name, x in self.differentiable.items()}
        out, lse = self.operators[0](**self.options | inputs, return_lse=True, backend=target.backend)
        results, seeds = ([out], [self.dout]) if self.dlse is None else ([out, lse], [self.dout, self.dlse])
        torch.autograd.backward(results, [as_tensor(seed) for seed in seeds])
        return {"out": array(out), "lse": array(lse)} | {f"d{name}": array(inputs[name].grad) for name in self.wanted}

    def compare(self, results):
        __tracebackhide__ = True
        faults = []
        for name, found in results.items():
            tolerance = max(tolerance_of(name, self.q.dtype), tolerance_of(name, found.dtype))
            if self.is_hard:
                tolerance = max(tolerance, 3 * self.errors_of_the_formula[name])
            if name == "lse" and not self.is_hard:
                faults.append(lse_mismatch(found, self.expected[name], self.q.dtype))
            faults.append(mismatch(name, found, self.expected[name], tolerance))
        if any(faults):
            pytest.fail("\n".join([*filter(None, faults), repr(self)]), pytrace=False)

    def check(self, target):
        """Compares what `run` returns with the reference, and returns it."""
        __tracebackhide__ = True
        results = self.run(target)
        self.compare(results)
        empty = np.isneginf(self.expected["lse"])[..., None]
        for name, found in results.items():
            if name in ("out", "dq"):
                assert_all(f"zeros in the rows of {name} that see nothing, for\n{self}\n", (found == 0) | ~empty)
        return results
