"""One attention call with its backward, and the comparison of both with the reference."""

from functools import cached_property

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import (
    accumulator,
    assert_all,
    mismatch,
    normal,
    tolerance_of,
)
from support.attention_reference import Attention
from support.layouts import blank, describe, lay_out


def random_qkv(dtype, *, batch=2, heads=2, kv_heads=None, queries=70, keys=150, channels=64, value_channels=None):
    rng = np.random.default_rng([batch, heads, queries, keys, channels])
    kv_shape = (batch, heads if kv_heads is None else kv_heads, keys)
    return (
        normal(rng, (batch, heads, queries, channels), dtype),
        normal(rng, (*kv_shape, channels), dtype),
        normal(rng, (*kv_shape, channels if value_channels is None else value_channels), dtype),
    )


class Problem:
    """`layout` is that of out, and of the dout, lse and dlse that the backward reads."""

    operators = (sk.attention, sk.attention_backward)
    reference = Attention

    def __init__(self, q, k, v, *, with_dlse=False, wanted=None, deterministic=False, layout="dense", **options):
        self.q, self.k, self.v = q, k, v
        self.options = options
        self.layout = layout
        rng = np.random.default_rng(q.shape)
        self.dout = lay_out(normal(rng, (*q.shape[:3], v.shape[3]), q.dtype), layout)
        self.dlse = lay_out(normal(rng, q.shape[:3], accumulator(q.dtype)), layout) if with_dlse else None
        self.wanted = wanted or tuple(self.differentiable)
        self.deterministic = deterministic

    @property
    def differentiable(self):
        """The inputs that have a gradient, by name."""
        mask = self.options.get("mask")
        return {"q": self.q, "k": self.k, "v": self.v} | ({} if mask is None or mask.dtype == bool else {"mask": mask})

    def __repr__(self):
        arguments = {"q": self.q, "k": self.k, "v": self.v, **self.options, "dout": self.dout, "dlse": self.dlse}
        arguments |= {"wanted": self.wanted, "deterministic": self.deterministic}
        return "\n".join(f"  {name} = {describe(value)}" for name, value in arguments.items())

    @cached_property
    def expected(self):
        reference = self.reference(self.q, self.k, self.v, **self.options)
        gradients = reference.gradients(self.dout, self.dlse)
        return {"out": reference.out, "lse": reference.lse} | {f"d{name}": gradients[name] for name in self.wanted}

    def forward(self, target):
        out = blank(self.dout.shape, self.q.dtype, self.layout)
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
        results = self.forward(target)
        return results | self.backward(target, **results)

    def compare(self, results):
        __tracebackhide__ = True
        faults = []
        for name, found in results.items():
            tolerance = max(tolerance_of(name, self.q.dtype), tolerance_of(name, found.dtype))
            faults.append(mismatch(name, found, self.expected[name], tolerance))
        if any(faults):
            pytest.fail("\n".join([*filter(None, faults), repr(self)]), pytrace=False)

    def check(self, target):
        """Compares the forward and then the backward with the reference, and returns what `run` does."""
        __tracebackhide__ = True
        forward = self.forward(target)
        self.compare(forward)
        backward = self.backward(target, **forward)
        self.compare(backward)
        empty = np.isneginf(self.expected["lse"])[..., None]
        for name, found in (forward | backward).items():
            if name in ("out", "dq"):
                assert_all(f"zeros in the rows of {name} that see nothing, for\n{self}\n", (found == 0) | ~empty)
        return forward | backward
