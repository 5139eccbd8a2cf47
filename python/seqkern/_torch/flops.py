"""What `FlopCounterMode` counts. As for PyTorch's own operators, that is the products, whatever a mask hides."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from seqkern._tables import ATTENTION, LONGFORMER, MATMUL, MATMUL_BACKWARD
from seqkern._torch.arguments import named
from seqkern._torch.known import ATTENTION_AXES, LONGFORMER_AXES
from seqkern._torch.private import is_fake
from seqkern._types import Options

_Scores = Callable[[Tensor, Tensor, Options], int]


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not (tensor.is_meta or is_fake(tensor))


def _attention_scores(q: Tensor, k: Tensor, given: Options) -> int:
    """Count one head's. Packed sequences whose lengths are unknown count as one."""
    known = (*ATTENTION_AXES.letters, "dropout", "q_starts", "kv_starts", "pages", "k_scale", "v_scale")
    options = named(ATTENTION, given, known, "FlopCounterMode")
    if options["pages"] is not None:
        return int(q.size(0) * q.size(2) * options["pages"].size(1) * k.size(2))
    starts = options["q_starts"], options["q_starts" if options["kv_starts"] is None else "kv_starts"]
    if not all(map(_has_values, starts)):
        return q.size(0) * q.size(2) * k.size(2)
    queries, keys = (x.cpu().long().diff() for x in starts)
    return int((queries * keys).sum())


def _longformer_scores(q: Tensor, _k: Tensor, given: Options) -> int:
    """Count a whole window for each token, and a row and a column for each global one that is known."""
    options = named(LONGFORMER, given, (*LONGFORMER_AXES.letters, "dropout"), "FlopCounterMode")
    globals_count = int(options["is_global"].count_nonzero()) if _has_values(options["is_global"]) else 0
    return int(q.size(2) * (q.size(0) * min(2 * options["window"] + 1, q.size(2)) + 2 * globals_count))


def _attention_like(name: str, scores: _Scores) -> dict[str, Callable[..., int]]:
    def forward(_results: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> int:
        return 2 * q.size(1) * scores(q, k, options) * (q.size(3) + v.size(3))

    def backward(_results: Any, *arguments: Any) -> int:
        """Count the scores again, and both operands' gradients of both products."""
        _wanted, _deterministic, _dout, q, k, v, *_, options = arguments
        return int(2 * q.size(1) * scores(q, k, options) * (3 * q.size(3) + 2 * v.size(3)))

    names = (name, f"{name}_with_remainder")
    return dict.fromkeys(names, forward) | {f"{each}_backward": backward for each in names}


def _product(result: Tensor, x: Tensor, trans_x: bool) -> int:
    return 2 * result.numel() * x.size(-2 if trans_x and x.dim() > 1 else -1)


def _product_backward(_results: Any, x: Tensor, _y: Tensor, dout: Tensor, wanted: Sequence[bool], options: Any) -> int:
    return sum(wanted) * _product(dout, x, MATMUL_BACKWARD.get(options, "trans_x"))


def _loss(_results: Any, x: Tensor, weight: Tensor, *others: Any) -> int:
    """Count the logits, and each gradient that is a product."""
    wanted = others[-2]
    return int(2 * x.numel() * weight.size(0) * (1 + sum(wanted[:2])))


# By the operator's name. Each takes its results, then its arguments.
FLOPS: dict[str, Callable[..., int]] = {
    **_attention_like("attention", _attention_scores),
    **_attention_like("longformer_attention", _longformer_scores),
    "matmul": lambda result, x, _y, options: _product(result, x, MATMUL.get(options, "trans_x")),
    "matmul_backward": _product_backward,
    "linear_cross_entropy": _loss,
    "linear_cross_entropy_backward": _loss,
}
