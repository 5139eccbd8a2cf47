"""The linear cross-entropy and its gradients in float64, from the whole logits."""

import numpy as np

from support.accuracy import F64, GRADIENT_TOLERANCE, RESULT_TOLERANCE, accumulator, assert_close


def loss_and_gradients(
    dloss,
    x,
    weight,
    labels,
    bias=None,
    logit_scale=1.0,
    softcap=None,
    label_smoothing=0.0,
    ignore_index=-100,
    reduction="mean",
):
    labels, weight = np.asarray(labels).astype(np.int64), weight.astype(F64)
    counts = labels != ignore_index
    rows = x[counts].astype(F64)
    logits = (rows @ weight.T + (0 if bias is None else bias.astype(F64))) * logit_scale
    slopes = logit_scale
    if softcap is not None:
        slopes = logit_scale * (1 - np.tanh(logits / softcap) ** 2)
        logits = softcap * np.tanh(logits / softcap)
    targets = np.full(logits.shape, label_smoothing / max(len(weight), 1))
    targets[np.arange(len(rows)), labels[counts]] += 1 - label_smoothing
    logits -= logits.max(1, keepdims=True, initial=-np.inf)
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    share = 1 / max(len(rows), 1) if reduction == "mean" else 1

    losses, dx = np.zeros(labels.shape), np.zeros(x.shape)
    losses[counts] = -(targets * np.where(targets > 0, logs, 0)).sum(1) * share
    weights = np.broadcast_to(np.asarray(dloss).astype(F64), labels.shape)[counts] * share
    dlogits = (np.exp(logs) - targets) * slopes * weights[:, None]
    dx[counts] = dlogits @ weight
    loss = losses if reduction == "none" else losses.sum()
    return loss, (dx, dlogits.T @ rows, None if bias is None else dlogits.sum(0))


def check_loss(target, dloss, x, weight, labels, wanted=("x", "weight", "bias"), **options):
    """Runs the forward and the backward against the reference. The loss has f32's bound for 16-bit inputs too."""
    __tracebackhide__ = True
    expected_loss, expected = loss_and_gradients(dloss, x, weight, labels, **options)
    loss = target.linear_cross_entropy(x, weight, labels, **options)
    assert loss.dtype == accumulator(x.dtype)
    assert_close("loss", loss, expected_loss, RESULT_TOLERANCE[loss.dtype])
    gradients = target.linear_cross_entropy_backward(dloss, x, weight, labels, wanted=wanted, **options)
    inputs = x, weight, options.get("bias")
    for name, found, reference, given in zip(gradients._fields, gradients, expected, inputs, strict=True):
        if name not in wanted or given is None:
            assert found is None
        else:
            assert found.dtype == given.dtype
            assert_close(f"d{name}", found, reference, GRADIENT_TOLERANCE[x.dtype])
    return loss, gradients
