"""A language model's head, whose logits are deferred in a training step so that its loss can be fused."""

import contextlib
import inspect
import itertools
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional
from transformers import PreTrainedModel

from seqkern import matmul
from seqkern._torch.compiler import fixed_when_traced, never_traced
from seqkern._torch.private import DisableAutocast, compiler_may_break_graph, compiler_sees_tensor
from seqkern.transformers._ctc import ctc_heads
from seqkern.transformers._deferred import Fate, defer
from seqkern.transformers._linear import LinearForward, is_plain_call, product_type
from seqkern.transformers._speed import why_slower_loss

# Deferring is wasted, and fusing doubles the head's work, when a gradient goes through the logits anyway. A program
# that does that in this many steps in a row is taken to do it in all.
_PATIENCE = 3


class HeadForward(LinearForward):
    """The `forward` of a head. `outcome` is the fate of its latest training step, or why that was left alone."""

    def __init__(self, layer: nn.Module, linear: bool | None) -> None:
        super().__init__(layer, linear)
        self.outcome: Fate | str | None = None
        self._wasted_steps = 0

    def __call__(self, input: Tensor) -> Tensor:
        """Compute the logits, or defer them."""
        layer = self._layer()
        is_training = layer.training and torch.is_grad_enabled()
        if is_training and (not is_compiling() or _leaves_graph(layer, input)):
            return self._train(input)
        return super().__call__(input)

    @never_traced
    def _train(self, input: Tensor) -> Tensor:
        layer = self._layer()
        if not _has_labels():
            return super().__call__(input)
        if reason := self._why_not_deferred(layer, input):
            self.outcome = reason
            return super().__call__(input)
        weight, bias = layer.weight, layer.bias
        dtype, multiply = product_type(weight), _multiply if self._takes(layer, input) else functional.linear
        # Copies, because a program may read its logits after the optimizer has changed the weights.
        x, weight = input.to(dtype, copy=True), weight.to(dtype, copy=True)
        bias = None if bias is None else bias.to(dtype, copy=True)
        self.outcome = Fate()
        with DisableAutocast():
            return defer(x, weight, bias, multiply, self.outcome)

    def _why_not_deferred(self, layer: Any, x: Tensor) -> str | None:
        if isinstance(self.outcome, Fate):
            self._wasted_steps = self._wasted_steps + 1 if self.outcome.got_gradient else 0
        if self._wasted_steps >= _PATIENCE:
            return why_unfused(self.outcome) or "other losses than the cross-entropy are made from its logits"
        if not is_plain_call(layer, x):
            return "its weight or input is not a plain tensor"
        weight = layer.weight
        if x.dim() < 2 or not (x.requires_grad or weight.requires_grad):
            return "it is not trained on a batch of tokens"
        return why_slower_loss(x.numel() // x.size(-1), weight, product_type(weight))


def why_unfused(outcome: Fate | str | None) -> str | None:
    """Say why a training step's loss was not fused."""
    if not isinstance(outcome, Fate):
        return outcome
    if outcome.is_watched:
        return "the program asks for the gradient of its logits"
    if outcome.is_fused:
        return None
    return f"its logits go to {outcome.first_reader or 'nothing'} and not straight to a plain cross-entropy"


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(x, weight, trans_y=True, bias=bias)


def _leaves_graph(layer: Any, x: Tensor) -> bool:
    """Tell whether a head that is being traced should run outside the graph, all of whose results are computed."""
    if not (is_dynamo_compiling() and _may_leave_graph() and is_plain_call(layer, x)):
        return False
    return not why_slower_loss(None, layer.weight, product_type(layer.weight))


@fixed_when_traced
def _may_leave_graph() -> bool:
    return compiler_may_break_graph() and (compiler_sees_tensor("labels") or _has_labels())


def _has_labels() -> bool:
    """Tell whether a model that is calling us was given labels. Without them, logits are there to be read.

    A wrong answer costs only time. The stack gives it without a change to the model's own `forward`, which Trainer,
    PEFT and accelerate inspect and wrap. A checkpoint ends the search, as its second run has other callers.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = itertools.takewhile(lambda frame: frame.f_globals.get("__name__") != "torch.utils.checkpoint", frames)
    callers = (frame.f_locals for frame in inside if frame.f_code.co_name == "forward")
    return any(isinstance(names.get("labels"), Tensor) for names in callers)


def language_heads(model: nn.Module) -> set[nn.Module]:
    """Find the linear layers that give a vocabulary's logits, also inside an adapter."""
    heads: set[nn.Module] = set()
    for part in {part for part in model.modules() if isinstance(part, PreTrainedModel)} - set(ctc_heads(model)):
        # Models without a head may raise anything from here.
        with contextlib.suppress(Exception):
            head = part.get_output_embeddings()
            layers = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
            heads |= {layer for layer in layers if layer.weight.shape == head.weight.shape}
    return heads
