"""Inputs and a differentiable float64 reference for the tests of PyTorch's features."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE

RESULT_BOUND = {getattr(torch, dtype.name): bound for dtype, bound in RESULT_TOLERANCE.items()}
GRADIENT_BOUND = {getattr(torch, dtype.name): bound for dtype, bound in GRADIENT_TOLERANCE.items()}


def randn(*shape, device="cpu", dtype=torch.float32, grad=False, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(device, dtype).requires_grad_(grad)


def qkv(queries=5, keys=7, channels=8, batch=2, **keywords):
    """Four query heads on two key heads."""
    shapes = [(batch, 4, queries, channels), (batch, 2, keys, channels), (batch, 2, keys, channels)]
    return [randn(*shape, seed=seed, **keywords) for seed, shape in enumerate(shapes, 1)]


def widened(*tensors):
    return [tensor.detach().double().cpu().requires_grad_(tensor.requires_grad) for tensor in tensors]


def plain_attention(q, k, v, mask=None, scale=None, causal=False):
    k, v = (tensor.repeat_interleave(q.size(1) // k.size(1), 1) for tensor in (k, v))
    scores = (q * (q.size(3) ** -0.5 if scale is None else scale)) @ k.mT
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(k.size(2) - q.size(2) + 1).bool(), -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def assert_within(found, expected, bound):
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= bound * expected.abs().max()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        sizes = [x.numel() for x in torch.utils._pytree.tree_leaves(results) if type(x) is torch.Tensor]
        self.elements = max([self.elements, *sizes])
        return results
