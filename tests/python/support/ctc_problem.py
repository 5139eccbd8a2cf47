"""A batch for CTC in any label format, which checks a target's results against the reference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest

import seqkern as sk
from support import ctc_reference as reference
from support.accuracy import (
    F32,
    F64,
    GRADIENT_TOLERANCE,
    RESULT_TOLERANCE,
    accumulator,
    assert_all,
    assert_close,
)
from support.targets import HostArray

FORMATS = ("lists", "padded", "negative", "concatenated", "sparse", "shuffled")

# Under a mask this low, as under any lower one, only the paths that meet it least often count.
MILD_MASK = -(2.0**14)

# CUDA has one set of CTC kernels for all its paths.
every_kernel = pytest.mark.targets("cpu", "cuda-plain", "opencl")
devices = pytest.mark.targets("cuda-plain", "opencl-full")


def in_format(labels, form, dtype=np.int32, on_host=False):
    """The arguments `labels` and `label_lengths`."""

    def array(values):
        values = np.array(values, dtype)
        return values.view(HostArray) if on_host else values

    counts, flat = [len(row) for row in labels], [label for row in labels for label in row]
    width = max(counts, default=0) + 1
    if form == "lists":
        return {"labels": labels}
    if form == "concatenated":
        return {"labels": array(flat), "label_lengths": array(counts)}
    if form in ("sparse", "shuffled"):
        indices = [(item, position) for item, count in enumerate(counts) for position in range(count)]
        order = np.random.default_rng(0).permutation(len(flat)) if form == "shuffled" else slice(None)
        return {"labels": sk.SparseLabels(array(np.reshape(indices, (-1, 2))[order]), array(np.array(flat)[order]))}
    padding = -100 if form == "negative" else 127
    table = array(np.reshape([[*row, *[padding] * (width - len(row))] for row in labels], (-1, width)))
    return {"labels": table} | ({} if form == "negative" else {"label_lengths": array(counts)})


def random_labels(rng, count, classes, blank=-1):
    return rng.choice(np.delete(np.arange(classes), blank), count).tolist()


def random_problem(frames, counts, classes, dtype=F32, scale=1, seed=0, **options):
    rng = np.random.default_rng(seed)
    logits = (scale * rng.standard_normal((frames, len(counts), classes))).astype(dtype)
    labels = [random_labels(rng, count, classes, options.get("blank", -1)) for count in counts]
    return CtcProblem(logits, labels, **options)


@dataclass
class CtcProblem:
    logits: np.ndarray
    labels: list
    input_lengths: list | None = None
    blank: int = -1
    collapse_repeated: bool = False
    merge_repeated: bool = True
    infeasible: str = "inf"
    form: str = "padded"
    integer: type = np.int32
    labels_on_host: bool = False
    lengths_on_host: bool = False
    normalize: bool = True
    mask: float = MILD_MASK  # A value among the logits that is so low that the reference cannot add it up.

    def arguments(self):
        lengths = self.input_lengths
        if lengths is not None and not self.lengths_on_host:
            lengths = np.array(lengths, self.integer)
        labels = in_format(self.labels, self.form, self.integer, self.labels_on_host)
        return {"logits": self.logits, "input_lengths": lengths, "blank": self.blank} | labels

    def items(self):
        """Each item's own logits, its labels and the blank."""
        for item, labels in enumerate(self.labels):
            frames = len(self.logits) if self.input_lengths is None else self.input_lengths[item]
            yield self.logits[:frames, item].astype(F64), labels, self.blank % self.logits.shape[2]

    def loss(self, target, return_grad=True):
        options = {
            name: getattr(self, name) for name in ("collapse_repeated", "merge_repeated", "infeasible", "normalize")
        }
        return target.ctc_loss(**self.arguments(), **options, return_grad=return_grad)

    def align(self, target, **options):
        return target.ctc_align(**self.arguments(), normalize=self.normalize, **options)

    def milder(self, logits):
        return np.where(logits == self.mask, MILD_MASK, logits)

    def overflowed(self, sums):
        with np.errstate(over="ignore"):
            return np.where(np.isinf(sums.astype(accumulator(self.logits.dtype))), np.copysign(np.inf, sums), sums)

    @cached_property
    def expected_loss(self):
        losses, grad = np.empty(len(self.labels)), np.zeros(self.logits.shape)
        for item, (logits, labels, blank) in enumerate(self.items()):
            kept = reference.collapsed(labels) if self.collapse_repeated else labels
            loss, slopes = reference.loss_and_gradient(
                self.milder(logits), kept, blank, self.merge_repeated, self.normalize
            )
            losses[item] = float(loss) + round(slopes[logits == self.mask].sum()) * (self.mask - MILD_MASK)
            grad[: len(logits), item] = slopes
        losses = self.overflowed(losses)
        grad[:, losses == np.inf] = 0
        return np.where((losses == np.inf) & (self.infeasible == "zero"), 0, losses), grad

    @cached_property
    def expected_alignment(self):
        """The paths, their scores and those of their frames."""
        paths = np.full((len(self.labels), len(self.logits)), -1)
        scores, shares = np.full(len(paths), -np.inf), np.full(paths.shape, -np.inf)
        for item, (logits, labels, blank) in enumerate(self.items()):
            if (path := reference.best_path(self.milder(logits), labels, blank)) is not None:
                paths[item, : len(path)], shares[item] = path, 0
                shares[item, : len(path)] = reference.frame_scores(logits, path, self.normalize)
                scores[item] = sum(shares[item].tolist())
        return paths, self.overflowed(scores), shares

    def assert_sums(self, name, found, expected):
        """Each item on its own, so that a long one does not hide the error of a short one."""
        assert found.dtype == accumulator(self.logits.dtype)
        tolerance = RESULT_TOLERANCE[F64] if found.dtype == F64 else 1e-5
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=name)

    def check_loss(self, target, tolerance=None):
        (loss, grad), (expected_loss, expected_grad) = self.loss(target), self.expected_loss
        self.assert_sums("loss", loss, expected_loss)
        assert grad.dtype == self.logits.dtype
        assert_close("grad", grad, expected_grad, tolerance or GRADIENT_TOLERANCE[grad.dtype])
        for item, (logits, _, _) in enumerate(self.items()):
            used = 0 if np.isinf(expected_loss[item]) else len(logits)
            assert_all(f"zero gradient of item {item}", grad[used:, item] == 0)
        self.assert_sums("loss alone", self.loss(target, return_grad=False), expected_loss)

    def check_alignment(self, target):
        path, score, shares = self.align(target, return_frame_scores=True)
        expected_path, expected_score, expected_shares = self.expected_alignment
        assert (path.dtype, path.shape) == (np.int32, expected_path.shape)
        assert_all("path", path == expected_path)
        self.assert_sums("score", score, expected_score)
        self.assert_sums("frame_scores", shares, expected_shares)

    def check_decoding(self, target):
        arguments = {name: value for name, value in self.arguments().items() if not name.startswith("label")}
        labels, counts = target.ctc_greedy_decode(**arguments, merge_repeated=self.merge_repeated)
        rows = [reference.emitted(logits.argmax(1), blank, self.merge_repeated) for logits, _, blank in self.items()]
        assert labels.dtype == counts.dtype == np.int32
        assert counts.tolist() == [len(row) for row in rows]
        assert labels.tolist() == [row + [-1] * (len(self.logits) - len(row)) for row in rows]

    def check(self, target, tolerance=None):
        self.check_loss(target, tolerance)
        self.check_alignment(target)
        self.check_decoding(target)
