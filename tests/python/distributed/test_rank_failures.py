"""Bad calls raise the same error on every rank, and a lost rank leaves no other waiting."""

import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
import torch

import seqkern as sk
import seqkern.distributed as skd
from support.ranks import Ranks


def ones(*shape, **keywords):
    return torch.ones(shape or (2, 4, 6, 8), **keywords)


def all_three(*shape, **keywords):
    return {name: ones(*shape, **keywords) for name in "qkv"}


# By name: what rank 1 alone passes, the error, and a part of its message.
EITHER = {
    "batch": (
        lambda: all_three(3, 4, 6, 8),
        ValueError,
        "shape of q is (3, 4, *, 8) on rank 1 and (2, 4, *, 8) on rank 0",
    ),
    "heads": (lambda: all_three(2, 2, 6, 8), ValueError, "the shape of q"),
    "type": (lambda: all_three(dtype=torch.float64), ValueError, "type of q is torch.float64 on rank 1"),
    "gradient": (lambda: {"v": ones(requires_grad=True)}, ValueError, "requires_grad of v is True on rank 1"),
    "window": (lambda: {"window": 3}, ValueError, "window is"),
    "scale": (lambda: {"scale": 0.5}, ValueError, "scale is 0.5 on rank 1 and None on rank 0"),
    "lse": (lambda: {"return_lse": True}, ValueError, "return_lse is True on rank 1"),
    "tokens": (lambda: {"v": ones(2, 4, 5, 8)}, ValueError, "on rank 1, v has 5 tokens, expected the 6 of"),
    "channels": (lambda: {"k": ones(2, 4, 6, 7)}, ValueError, "on rank 1, k has"),
    "rank 3": (lambda: {"q": ones(4, 6, 8)}, ValueError, "on rank 1, q has shape (4, 6, 8)"),
    "matrix": (lambda: {"q": ones(6, 8)}, ValueError, "on rank 1, q has shape (6, 8)"),
    "integers": (lambda: all_three(dtype=torch.int32), TypeError, "on rank 1, q"),
    "numpy": (lambda: {"k": np.ones((2, 4, 6, 8), np.float32)}, TypeError, "k is of type ndarray"),
    "negative": (lambda: {"window": -1}, ValueError, "on rank 1, window"),
    "backend": (lambda: {"backend": "abacus"}, ValueError, "abacus"),
    "dropout": (lambda: {"dropout": sk.Dropout(0.5, 1)}, NotImplementedError, "dropout is set"),
    "out": (lambda: {"out": ones()}, NotImplementedError, "out is set"),
}
CASES = {
    "attention": EITHER
    | {
        "causal": (lambda: {"causal": True}, ValueError, "causal is True on rank 1"),
        "cap": (lambda: {"softcap": 3}, ValueError, "softcap is 3.0 on rank 1"),
        "layout": (lambda: {"layout": "zigzag"}, ValueError, "layout is zigzag on rank 1"),
        "unknown": (lambda: {"layout": "striped"}, ValueError, "layout is 'striped'"),
        "offset": (lambda: {"q_offset": 1}, ValueError, "q_offset is 1 on rank 1"),
        "offsets": (lambda: {"q_offset": [1, 2]}, NotImplementedError, "q_offset has a value per item"),
        "lengths": (lambda: {"kv_lengths": [1, 2]}, ValueError, "kv_lengths is (1, 2) on rank 1"),
        "one length": (lambda: {"kv_lengths": [1]}, ValueError, "kv_lengths has 1 values"),
        "fractions": (lambda: {"kv_lengths": [1.5, 2]}, TypeError, "kv_lengths"),
        "mask": (lambda: {"mask": ones(6, 6)}, NotImplementedError, "mask is set"),
        "packed": (lambda: {"q_starts": [0, 6]}, NotImplementedError, "q_starts is set"),
        "paged": (lambda: {"pages": [[0], [1]]}, NotImplementedError, "pages is set"),
        "scaled": (lambda: {"v_scale": 2.0}, NotImplementedError, "v_scale is set"),
        "8 bits": (lambda: dict.fromkeys("kv", ones(dtype=torch.int8)), NotImplementedError, "k has type torch.int8"),
        "invariant": (lambda: {"batch_invariant": True}, NotImplementedError, "batch_invariant is set"),
        "sinks": (lambda: {"sinks": ones(4)}, ValueError, "the list of inputs is ['q', 'k', 'v', 'sinks']"),
        "table": (lambda: {"distance_bias": ones(4, 2)}, ValueError, "on rank 1, distance_bias has shape (4, 2)"),
        "nan": (lambda: {"scale": torch.tensor(torch.nan)}, ValueError, "on rank 1, scale is nan, expected a finite"),
        "learned": (lambda: {"scale": ones(8, requires_grad=True)}, NotImplementedError, "scale requires a gradient"),
    },
    "longformer_attention": EITHER
    | {
        "twin": (lambda: {"global_k": ones()}, ValueError, "the list of inputs is ['q', 'k', 'v', 'global_k']"),
        "whole mask": (lambda: {"mask": ones(2, 18).bool()}, ValueError, "mask has shape (2, 18), expected (2, 6)"),
        "negative": (lambda: {"mask": -ones(2, 6).long()}, ValueError, "mask is of integers and has a negative value"),
        "positive": (lambda: {"mask": ones(2, 6)}, ValueError, "mask is floating and has a positive value"),
        "floating": (lambda: {"is_global": ones(2, 6)}, TypeError, "is_global has type torch.float32"),
        "compact": (
            lambda: {"is_global": ones(2, 6).bool(), "global_q": ones(2, 4, 5, 8), "compact_global_q": True},
            ValueError,
            "global_q has 5 rows, expected item 0's 6 global tokens",
        ),
    },
}


def call(group, operator, case=None, **options):
    changes = CASES[operator][case][0]() if case and group.rank() == 1 else {}
    return getattr(skd, operator)(**all_three() | {"window": 2} | options | changes, group=group).mean().item()


def assert_same_error(errors, kind, text):
    assert {type(error) for error in errors} == {kind}, errors
    assert len({str(error) for error in errors}) == 1, errors
    assert text in str(errors[0])


@pytest.mark.parametrize(("operator", "case"), [(operator, case) for operator in CASES for case in CASES[operator]])
def test_one_bad_rank_fails_all_alike(ranks, operator, case):
    errors = ranks.errors(3, call, operator, case)
    assert_same_error(errors, *CASES[operator][case][1:])
    assert str(errors[0]).startswith(f"distributed.{operator}: ")
    assert ranks.run(3, call, operator) == pytest.approx([1] * 3)


@pytest.mark.parametrize("size", [1, 3])
def test_errors_that_all_ranks_make(ranks, size):
    errors = ranks.errors(size, call, "attention", kv_lengths=[0, 6 * size + 1])
    assert_same_error(errors, ValueError, f"kv_lengths[1] is {6 * size + 1}")
    assert_same_error(ranks.errors(size, call, "attention", dropout=sk.Dropout(0.1, 1)), NotImplementedError, "dropout")


def call_different_operators(group):
    call(group, list(CASES)[group.rank()])


def test_ranks_in_different_operators(ranks):
    errors = ranks.errors(2, call_different_operators)
    assert_same_error(errors, ValueError, "the operator is longformer_attention on rank 1 and attention on rank 0")


def pass_compact_queries_on_one_rank(group):
    call(group, "longformer_attention", global_q=ones(), compact_global_q=group.rank() == 1)


def test_ranks_that_lay_out_their_global_queries_differently(ranks):
    assert_same_error(ranks.errors(2, pass_compact_queries_on_one_rank), ValueError, "compact_global_q is True on")


def penalise_a_gradient(group, operator):
    inputs = all_three(requires_grad=True)
    loss = getattr(skd, operator)(**inputs, window=2, group=group).sum()
    (gradient,) = torch.autograd.grad(loss, inputs["q"], create_graph=True)
    torch.autograd.grad(loss + gradient.square().sum(), inputs["k"])


@pytest.mark.parametrize("operator", CASES)
def test_a_second_derivative_is_refused(ranks, operator):
    errors = ranks.errors(2, penalise_a_gradient, operator)
    assert_same_error(errors, NotImplementedError, f"distributed.{operator}: a gradient is differentiated")
    assert ranks.run(2, call, operator) == pytest.approx([1] * 2)


def spell_options_differently(group):
    spellings = [
        {"window": 2, "scale": 1, "softcap": None, "causal": 1, "kv_lengths": [3, 4]},
        {"window": [np.int32(2), 2], "scale": np.float32(1), "softcap": 0, "causal": True, "kv_lengths": np.r_[3, 4]},
    ]
    return call(group, "attention", backend=[None, "cpu"][group.rank()], **spellings[group.rank()])


def test_equal_options_agree_however_they_are_written(ranks):
    assert ranks.run(2, spell_options_differently) == [pytest.approx(11 / 12), 0]  # The rows that see a key.


def lose_a_rank(group, operator, fatal_function, number):
    """Trains until an error, and gives its delay. Rank 1 sends itself a signal when it reaches a function of sk."""
    fatal = mock.patch.object(sk, fatal_function, side_effect=lambda *_, **__: os.kill(os.getpid(), number))
    if group.rank() == 1:
        fatal.start()

    def train():
        for _ in range(2):
            getattr(skd, operator)(**all_three(requires_grad=True), window=100, group=group).sum().backward()

    start = time.monotonic()
    with pytest.raises(RuntimeError):
        train()
    return time.monotonic() - start


@pytest.mark.parametrize(
    ("operator", "fatal_function", "number"),
    [
        ("attention", "attention", signal.SIGKILL),  # In the checks, before anything is sent.
        ("attention", "attention_backward", signal.SIGKILL),
        ("longformer_attention", "attention", signal.SIGKILL),  # With the halo on its way.
        ("longformer_attention", "longformer_attention_backward", signal.SIGKILL),
        ("attention", "attention_backward", signal.SIGSTOP),  # Its connections stay open, as if its host had gone.
    ],
)
def test_a_lost_rank_fails_the_others_within_the_timeout(tmp_path, operator, fatal_function, number):
    timeout = 4
    with Ranks(tmp_path, 3, timeout=timeout) as ranks:
        first, _, last = ranks.start(3, lose_a_rank, operator, fatal_function, number)
        # The allowance is for the work before the loss, on a busy machine.
        assert max(first.result(5 * timeout), last.result(5 * timeout)) < 2 * timeout
