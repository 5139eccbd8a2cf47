"""A softmax problem in logical terms, run in any layout and compared with the reference."""

from dataclasses import replace

import numpy as np

import seqkern as sk
from support import softmax_reference as reference
from support.accuracy import (
    F32,
    FLOATS,
    GRADIENT_TOLERANCE,
    I8,
    RESULT_TOLERANCE,
    U8,
    assert_all,
    assert_close,
    locate,
    random_operand,
)
from support.layouts import blank, describe, lay_out
from support.softmax_reference import to_blocked

INTEGERS = (I8, U8)
TYPES = (*FLOATS, *INTEGERS)
IN_PLACE = "in_place"


def random_values(shape, dtype=F32, seed=0):
    return random_operand(np.random.default_rng(seed), shape, dtype)


def assert_matches(name, found, expected, tolerances):
    __tracebackhide__ = True
    if found.dtype not in INTEGERS:
        assert_close(name, found, expected, tolerances[found.dtype])
        return
    limits = np.iinfo(found.dtype)
    # Either neighbour will do only where the true value is next to a tie.
    wrong = np.abs(found - np.clip(np.nan_to_num(expected), limits.min, limits.max)) > 0.51
    assert not wrong.any(), f"{name}: found {found[wrong][:8]}, expected {expected[wrong][:8]}; {locate(wrong)}"


class Problem:
    """`layout` is that of the inputs. `out` is that of an array to write into, or IN_PLACE; `mask` is the mask's."""

    def __init__(self, x, axis=-1, *, dtype=None, blocks=(), layout="dense", out=None, mask=None, **options):
        self.x, self.axis, self.blocks, self.options = x, axis, blocks, options
        self.layout, self.out, self.mask = layout, out, mask
        self.dtype = dtype or (x.dtype if x.dtype in FLOATS else F32)
        self.old = x if out == IN_PLACE else random_values(x.shape, self.dtype, seed=1)

    def __str__(self):
        options = {name: describe(value) for name, value in self.options.items()}
        arrangement = f"blocks {self.blocks}, layout {self.layout}, out {self.out}, mask {self.mask}"
        return f"{self.x.dtype}{self.x.shape} to {self.dtype}, axis {self.axis}, {arrangement}, {options}"

    def arrange(self, values, layout, writable=False):
        array = lay_out(to_blocked(values, self.blocks, 99 if values.dtype in INTEGERS else np.nan), layout)
        array.flags.writeable = writable
        return array

    def call(self, target, operator, first, *others, dtype, options):
        """Runs an operator, with `first` as the input that it may overwrite."""
        arrays = [self.arrange(first, self.layout, self.out == IN_PLACE)]
        arrays += [self.arrange(values, self.layout) for values in others]
        blocked = sk.Blocked(self.x.shape, self.blocks) if self.blocks else None
        if self.out is None:
            result = target.call(operator, *arrays, self.axis, dtype=dtype, blocked=blocked, **options)
        else:
            out = arrays[0] if self.out == IN_PLACE else self.arrange(self.old.astype(dtype), self.out, True)
            result = target.call(operator, *arrays, self.axis, out=out, blocked=blocked, **options)
            assert result is out
        assert result.dtype == dtype
        return result

    def forward(self, target):
        """The result and dropout's mask, as they lie in their blocks."""
        options, mask = dict(self.options), None
        if self.mask:
            mask = blank(to_blocked(self.x, self.blocks, 0).shape, U8, self.mask)
            mask[...] = 7
            options["dropout"] = replace(options["dropout"], mask=mask)
        return self.call(target, sk.softmax, self.x, dtype=self.dtype, options=options), mask

    def compare(self, name, found, expected, tolerances):
        __tracebackhide__ = True
        assert_matches(f"{name} of {self}", found, to_blocked(expected, self.blocks, 0), tolerances)
        if self.blocks:
            is_padding = to_blocked(np.zeros(expected.shape, bool), self.blocks, True)
            assert_all(f"zero padding in {name} of {self}", ~is_padding | (found == 0))

    def check_forward(self, target):
        out, mask = self.forward(target)
        self.compare("out", out, reference.softmax(self.x, self.axis, old=self.old, **self.options), RESULT_TOLERANCE)
        if dropout := self.options.get("dropout"):
            kept = to_blocked(reference.kept_elements(dropout, self.x.shape), self.blocks, False)
            assert_all(f"zero where dropped in {self}", kept | (out == 0))
            assert_all(f"the mask of {self}", np.asarray(mask is None or mask == kept))
        return out

    def backward(self, target, y_dtype=None):
        """The gradient and its reference. dy has the result's type, and dx has x's unless it overwrites dy."""
        options = {name: value for name, value in self.options.items() if name not in ("inf_as_zero", "post_ops")}
        unscaled = {
            name: value for name, value in self.options.items() if name in ("log", "logit_scale", "inf_as_zero")
        }
        dy = random_values(self.x.shape, self.dtype if self.dtype in FLOATS else F32, seed=2)
        y = reference.softmax(self.x, self.axis, **unscaled).astype(y_dtype or dy.dtype)
        dtype = self.x.dtype if self.x.dtype in FLOATS and self.out != IN_PLACE else dy.dtype
        dx = self.call(target, sk.softmax_backward, dy, y, dtype=dtype, options=options)
        return dx, reference.softmax_backward(dy, y, self.axis, **options)

    def check(self, target, y_dtype=None):
        self.check_forward(target)
        self.compare("dx", *self.backward(target, y_dtype), GRADIENT_TOLERANCE)
