"""seqkern's CTC and PyTorch's, each called in the fastest way that we know. The blank is class 0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import seqkern as sk
from seqkern.cli._bench.arrays import as_tensor
from seqkern.cli._bench.contenders import TORCH, bind_torch
from seqkern.cli._problems import Call, Contender, Inputs


def _loss(inputs: Inputs) -> Call:
    return partial(sk.ctc_loss, **inputs, blank=0, infeasible="inf", return_grad=True)


def _align(inputs: Inputs) -> Call:
    return partial(sk.ctc_align, inputs["logits"], inputs["labels"], blank=0)


def _decode(inputs: Inputs) -> Call:
    return partial(sk.ctc_greedy_decode, inputs["logits"], blank=0)


def _with_autograd(inputs: Inputs, losses_of: Callable[[Any], Any]) -> Call:
    import torch

    logits = as_tensor(inputs["logits"])
    ones = torch.ones(logits.size(1), device=logits.device)
    return bind_torch(losses_of, {"logits": logits, "dout": ones}, ["logits"])


def _autograd(inputs: Inputs) -> Call:
    return _with_autograd(inputs, partial(sk.ctc_loss, labels=inputs["labels"], blank=0, infeasible="inf"))


def _pytorch(inputs: Inputs, *, cudnn: bool = False) -> Call:
    import torch

    labels = as_tensor(inputs["labels"])
    batch, count = labels.shape
    input_lengths: Any = [len(inputs["logits"])] * batch
    label_lengths: Any = [count] * batch
    if "input_lengths" in inputs:
        input_lengths, label_lengths = inputs["input_lengths"].tolist(), inputs["label_lengths"].tolist()
    # PyTorch takes cuDNN's kernels for concatenated int32 labels on the host, of which an item has fewer than 256.
    labels = labels.flatten().int().cpu() if cudnn else labels.long()

    def losses_of(logits: Any) -> Any:
        log_probs = logits.log_softmax(2, dtype=torch.float32)
        return torch.nn.functional.ctc_loss(log_probs, labels, input_lengths, label_lengths, reduction="none")

    return _with_autograd(inputs, losses_of)


OURS = {
    "loss": Contender("seqkern", _loss),
    "autograd": Contender("seqkern", _autograd, TORCH),
    "align": Contender("seqkern", _align),
    "decode": Contender("seqkern", _decode),
}
PYTORCH = Contender("torch", _pytorch, TORCH, waits_for_gpu=True)
CUDNN = Contender("torch, cuDNN", partial(_pytorch, cudnn=True), TORCH, waits_for_gpu=True)
