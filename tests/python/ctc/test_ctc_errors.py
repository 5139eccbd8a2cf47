"""Bad arguments on the host are refused by name. Bad values on a device spoil only their item."""

from dataclasses import replace

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F64, assert_all, assert_same_bits
from support.ctc_problem import FORMATS, devices, random_problem
from support.errors import cases, ones
from support.targets import on_host, one_of_each_backend

GOOD = {"logits": ones(6, 2, 4), "labels": [[0, 1], [2]]}


def sparse(*indices):
    return {"labels": sk.SparseLabels(indices, [0] * len(indices))}


FRAMES = (
    ({"logits": ones(6, 4)}, ValueError, r"logits has shape \(6, 4\), expected rank 3"),
    ({"logits": ones(6, 2, 4, dtype=np.int32)}, TypeError, "logits has type int32, expected float"),
    ({"logits": [[[1.0]]]}, TypeError, "logits is of type list"),
    ({"blank": 4}, ValueError, r"blank is 4, expected a class in \[-4, 4\)"),
    ({"blank": -5}, ValueError, "blank is -5"),
    ({"blank": 0.5}, TypeError, "blank is of type float"),
    ({"input_lengths": [6]}, ValueError, r"input_lengths has shape \(1,?\), expected \(2,?\)"),
    ({"input_lengths": [6, 7]}, ValueError, "input_lengths of item 1 is 7, expected 0 to the 6 frames"),
    ({"input_lengths": [-1, 6]}, ValueError, "input_lengths of item 0 is -1"),
    ({"input_lengths": on_host([6, 2**64 - 1], np.uint64)}, ValueError, "input_lengths of item 1 is 9"),
    ({"input_lengths": ones(2)}, TypeError, "input_lengths has type float32, expected an integer"),
)
LABELS = (
    ({"normalize": None}, TypeError, "normalize is None, expected True or False"),
    ({"labels": None}, TypeError, "labels is of type NoneType"),
    ({"labels": [[0], [1], [2]]}, ValueError, "labels has 3 items, expected the 2 of logits"),
    ({"labels": [[0], [1], []]}, ValueError, "label_lengths has 3 items, expected the 2 of logits"),
    ({"labels": [0, 1]}, ValueError, "labels has shape .* or rank 1 with label_lengths"),
    ({"labels": ones(2, 1, 1, dtype=int)}, ValueError, r"labels has shape \(2, 1, 1\)"),
    ({"labels": ones(2, 1)}, TypeError, "labels has type float32"),
    ({"labels": [[0.5], [1, 2]]}, TypeError, "an item of labels is of type float"),
    ({"labels": [[0], [1, 4]]}, ValueError, r"label 1 of item 1 is 4, expected a class in \[0, 4\)"),
    ({"labels": [[3], [1, 2]]}, ValueError, "label 0 of item 0 is 3, .* other than the blank, 3"),
    ({"labels": [[0], [1, -1]]}, ValueError, "label 1 of item 1 is -1"),
    ({"labels": on_host([[0, 1], [-100, 1]])}, ValueError, "label 0 of item 1 is -100"),
    ({"labels": on_host([[0, 2**32], [1, 1]])}, ValueError, "label 1 of item 0 is 4294967296"),
    ({"label_lengths": [2, 2]}, ValueError, "label 1 of item 1 is -1, expected"),
    ({"label_lengths": [3, 1]}, ValueError, "label_lengths of item 0 is 3, expected 0 to the 2"),
    ({"label_lengths": [1, -1]}, ValueError, "label_lengths of item 1 is -1"),
    ({"label_lengths": [[1, 1]]}, ValueError, "label_lengths has shape .* expected rank 1"),
    ({"labels": [0, 1, 2], "label_lengths": [2, 2]}, ValueError, "label_lengths of item 1 is 2, expected 0 to the 1"),
    ({"labels": [0, 1, 2], "label_lengths": [1, 1]}, ValueError, "label_lengths add up to 2, expected the 3"),
    (sparse((1, 0), (0, 1)), ValueError, r"indices\[1\] is position 1 of item 0, expected position 0: .* once"),
    (sparse((0, 0), (0, -1)), ValueError, r"indices\[1\] is position -1 of item 0, expected position 0"),
    (sparse((1, 0), (0, 0), (1, 0)), ValueError, r"indices\[[02]\] is position 0 of item 1, expected position 1"),
    (sparse((1, 0), (1, 2)), ValueError, r"indices\[1\] is position 2 of item 1, expected position 1"),
    (sparse((0, 0), (2, 0)), ValueError, r"indices\[1\] is for item 2, expected an item in \[0, 2\)"),
    (sparse((-1, 0)), ValueError, r"indices\[0\] is for item -1"),
    (sparse((0, 0, 0)), ValueError, r"indices has shape \(1, 3\), expected \(1, 2\)"),
    (sparse((0, 0)) | {"label_lengths": [1, 0]}, ValueError, "label_lengths is given with sparse labels"),
)


@one_of_each_backend
@cases(
    *FRAMES,
    *LABELS,
    ({"infeasible": "skip"}, ValueError, "infeasible is 'skip', expected 'error', 'zero' or 'inf'"),
    ({"infeasible": None}, TypeError, "infeasible is of type NoneType"),
)
def test_the_loss_refuses(target, bad, error, pattern):
    with pytest.raises(error, match=f"^ctc_loss: .*{pattern}"):
        target.ctc_loss(**GOOD | bad)
    assert np.isfinite(target.ctc_loss(**GOOD)).all()


@one_of_each_backend
@cases(*FRAMES, *LABELS)
def test_the_alignment_refuses(target, bad, error, pattern):
    with pytest.raises(error, match=f"^ctc_align: .*{pattern}"):
        target.ctc_align(**GOOD | bad)


@one_of_each_backend
@cases(*FRAMES)
def test_decoding_refuses(target, bad, error, pattern):
    with pytest.raises(error, match=f"^ctc_greedy_decode: .*{pattern}"):
        target.ctc_greedy_decode(**{"logits": GOOD["logits"]} | bad)


@one_of_each_backend
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_on_host", [False, True])
def test_an_infeasible_item_is_named_with_both_counts(target, form, is_on_host):
    problem = random_problem(9, [0, 0, 0], 4, input_lengths=[9, 4, 9], infeasible="error", form=form)
    problem = replace(problem, labels=[[0], [1, 1, 1], [2]], labels_on_host=is_on_host, lengths_on_host=is_on_host)
    with pytest.raises(ValueError, match=r"^ctc_loss: item 1 is infeasible: it has 4 frames, expected at least 5 "):
        problem.loss(target)
    replace(problem, input_lengths=[9, 5, 9]).check_loss(target)


@devices
def test_float64_needs_the_cpu(target):
    with pytest.raises(RuntimeError, match="float64"):
        target.ctc_loss(ones(6, 2, 4, dtype=F64), GOOD["labels"])


@devices
@pytest.mark.parametrize(
    ("form", "name", "index", "value", "spoilt"),
    [
        *(("padded", "labels", (1, 2), value, [1]) for value in (4, 5, -1, 2**31, 2**32 + 1, -(2**63))),
        *(("padded", "label_lengths", 1, value, [1]) for value in (-1, 5, 2**32 + 1)),
        *(("padded", "input_lengths", 1, value, [1]) for value in (-1, 13, 2**32 + 9)),
        ("negative", "labels", (1, 1), -1, [1]),
        ("concatenated", "labels", 0, 10**6, [0]),
        *(("concatenated", "label_lengths", 1, value, [1, 2]) for value in (-1, 7, 2**63 - 1)),
        ("sparse", "values", 8, 4, [2]),
        *(("sparse", "indices", (4, 0), value, [0, 1, 2]) for value in (0, 3, -1, 2**32 + 1)),
        *(("sparse", "indices", (4, 1), value, [0, 1, 2]) for value in (0, -1, 10**9)),
    ],
    ids=str,
)
def test_a_bad_value_on_the_device_spoils_its_item(target, form, name, index, value, spoilt):
    arguments = random_problem(12, [3, 3, 3], 5, input_lengths=[12, 9, 10], form=form, integer=np.int64).arguments()

    def results():
        loss, grad = target.ctc_loss(**arguments, return_grad=True)
        return loss, grad.swapaxes(0, 1), *target.ctc_align(**arguments, return_frame_scores=True)

    clean = results()
    (vars(arguments["labels"]) if form == "sparse" else arguments)[name][index] = value
    for found, expected in zip(results(), clean, strict=True):
        assert_all("spoilt", found[spoilt] == -1 if found.dtype == np.int32 else np.isnan(found[spoilt]))
        assert_same_bits("the other items", np.delete(found, spoilt, 0), np.delete(expected, spoilt, 0))


@devices
def test_a_bad_length_on_the_device_decodes_to_minus_one(target):
    labels, counts = target.ctc_greedy_decode(ones(2, 3, 4), np.array([3, 2, -1]))
    assert (labels.tolist(), counts.tolist()) == ([[-1, -1], [0, -1], [-1, -1]], [-1, 1, -1])
