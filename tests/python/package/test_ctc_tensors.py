"""CTC under autograd, autocast and torch.compile, its drop-ins, and the CTC heads of transformers."""

import copy
import inspect

import pytest
import torch
import transformers
from torch.nn import functional

import seqkern as sk
import seqkern.torch
import seqkern.transformers
from seqkern.transformers import _ctc
from support.tensors import GRADIENT_BOUND, assert_within, randn, widened

LABELS = [[1, 2, 2], [], [4, 1]]
PADDED = [[1, 2, 2], [0, 0, 0], [4, 1, 0]]
LENGTHS, COUNTS = [9, 5, 7], [3, 0, 2]


def pytorch_losses(logits):
    return functional.ctc_loss(logits.log_softmax(2), torch.tensor(PADDED), LENGTHS, COUNTS, reduction="none")


def assert_same_function(ours, theirs, logits):
    (wide,) = widened(logits)
    found, expected = ours(logits), theirs(wide)
    assert_within(found, expected, 1e-5)
    weights = randn(*expected.shape, dtype=torch.float64)
    gradients = torch.autograd.grad(found, logits, weights.to(found)) + torch.autograd.grad(expected, wide, weights)
    assert gradients[0].dtype == logits.dtype
    assert_within(*gradients, GRADIENT_BOUND[logits.dtype])


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autograd_weighs_each_item_also_under_autocast(device, kind):
    @torch.autocast(device)
    def ours(logits):
        return sk.ctc_loss(logits, LABELS, LENGTHS, blank=0)

    logits = randn(3, 9, 5, device=device, dtype=kind, grad=True).transpose(0, 1)
    assert ours(logits).dtype == torch.float32
    assert_same_function(ours, pytorch_losses, logits)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_loss_and_the_scores_of_an_alignment_have_their_true_gradients(normalize):
    def results(logits):
        arguments, options = (logits, LABELS, LENGTHS), {"blank": 0, "normalize": normalize}
        scores = sk.ctc_align(*arguments, **options, return_frame_scores=True)[1:]
        return sk.ctc_loss(*arguments, **options), sk.ctc_align(*arguments, **options)[1], *scores

    assert torch.autograd.gradcheck(results, randn(9, 3, 5, dtype=torch.float64, grad=True), fast_mode=True)


@pytest.mark.parametrize("operator", [sk.ctc_loss, sk.ctc_align])
@pytest.mark.parametrize("bad", [{"blank": 0.5}, {"input_lengths": 9}, {"labels": "ab"}], ids=str)
def test_a_bad_type_is_named_also_under_autograd(operator, bad):
    with pytest.raises(TypeError, match=f"^{operator.__name__}: {next(iter(bad))} is of type"):
        operator(randn(9, 3, 5, grad=True), **{"labels": LABELS, "blank": 0} | bad)


def test_only_a_last_backward_overwrites_a_gradient_that_is_its_own(device):
    logits, weights = randn(9, 3, 5, device=device, grad=True), randn(3, device=device)
    loss, grad = sk.ctc_loss(logits, LABELS, blank=0, return_grad=True)
    unweighted, expected = grad.clone(), grad * weights[:, None]
    assert torch.equal(torch.autograd.grad(loss, logits, weights)[0], expected)
    assert torch.equal(grad, unweighted)
    loss = sk.ctc_loss(logits, LABELS, blank=0)
    for retain in (True, True, False):
        assert torch.equal(torch.autograd.grad(loss, logits, weights, retain_graph=retain)[0], expected)
    loss = sk.ctc_loss(logits, LABELS, blank=0)
    (batch,) = torch.autograd.grad(loss, logits, torch.stack([weights, -weights]), is_grads_batched=True)
    assert torch.equal(batch, torch.stack([expected, -expected]))


def test_a_second_derivative_is_refused():
    logits = randn(9, 3, 5, grad=True)
    loss, grad = sk.ctc_loss(logits, LABELS, blank=0, return_grad=True)
    (first,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
    assert torch.equal(first, grad)
    with pytest.raises(NotImplementedError, match="ctc_loss: a second derivative"):
        first.square().sum().backward()


def test_opcheck(device):
    logits = randn(3, 9, 5, device=device, grad=True).transpose(0, 1)
    labels, lengths, counts = (torch.tensor(values, device=device) for values in (PADDED, LENGTHS, COUNTS))
    inputs = (logits, labels, counts, None, lengths, 0, None)
    # The check of compiled gradients would differentiate the loss's gradient, and add scores to an integer path.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.seqkern.ctc_loss, (*inputs, False, True, "inf", True), test_utils=checks)
    torch.library.opcheck(torch.ops.seqkern.ctc_align, inputs, test_utils=checks)
    torch.library.opcheck(torch.ops.seqkern.ctc_align_frames, (*inputs, False), test_utils=checks)
    torch.library.opcheck(torch.ops.seqkern.ctc_greedy_decode, (logits.detach(), lengths, 0, None, True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_into_one_graph(device, dynamic):
    def all_of_them(logits, padded, lengths, counts):
        drop_in = seqkern.torch.ctc_loss(logits.log_softmax(2), padded, lengths, COUNTS)
        drop_in += seqkern.torch.ctc_loss(logits, padded, lengths, counts, normalize=False)
        loss, grad = sk.ctc_loss(2 * logits, LABELS, LENGTHS, blank=0, return_grad=True)
        path, score = sk.ctc_align(logits, sk.SparseLabels([[0, 0], [2, 0]], [1, 3]), lengths)
        score = score + sk.ctc_align(logits, LABELS, blank=0, normalize=False)[1]
        shares = sk.ctc_align(logits, LABELS, blank=0, return_frame_scores=True)[2]
        return (
            drop_in + (loss + score).sum() + shares.square().sum(),
            grad,
            path,
            *sk.ctc_greedy_decode(logits, lengths),
        )

    logits = randn(9, 3, 5, device=device, grad=True)
    arguments = logits, *(torch.tensor(values, device=device) for values in (PADDED, LENGTHS, COUNTS))
    compiled = torch.compile(all_of_them, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    found, expected = compiled(*arguments), all_of_them(*arguments)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(results[0], logits) for results in (found, expected)))


@pytest.mark.usefixtures("cuda")
def test_a_graph_replays_with_new_values_and_makes_an_infeasible_item_nan():
    logits = randn(9, 3, 5, device="cuda")
    labels, lengths, counts = (torch.tensor(values, device="cuda") for values in (PADDED, LENGTHS, COUNTS))
    expected, _ = sk.ctc_loss(logits, labels, lengths, counts, blank=0, return_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, _ = sk.ctc_loss(logits, labels, lengths, counts, blank=0, return_grad=True)
    lengths[0] = 3
    graph.replay()
    assert loss[0].isnan()
    assert torch.equal(loss[1:], expected[1:])


def test_the_drop_in_has_the_signature_of_pytorch():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (seqkern.torch.ctc_loss, functional.ctc_loss))
    assert [(each.name, each.default) for each in ours][:-1] == [(each.name, each.default) for each in theirs]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["padded", "concatenated", "unbatched", "infeasible"])
def test_the_drop_in_matches_pytorch(device, reduction, form):
    arguments = {
        "padded": (torch.tensor(PADDED), tuple(LENGTHS), tuple(COUNTS)),
        "concatenated": tuple(torch.tensor(x, dtype=torch.int32) for x in ([1, 2, 2, 4, 1], LENGTHS, COUNTS)),
        "unbatched": (torch.tensor([1, 2, 2]), torch.tensor(8), torch.tensor(3)),
        "infeasible": (torch.tensor(PADDED), [3, 5, 7], COUNTS),
    }[form]

    def through(kind):
        module = kind(reduction=reduction, zero_infinity=form == "infeasible")
        return lambda logits: module(logits.log_softmax(-1), arguments[0].to(logits.device), *arguments[1:])

    logits = randn(*((9, 5) if form == "unbatched" else (9, 3, 5)), device=device, grad=True)
    assert_same_function(through(seqkern.torch.CTCLoss), through(torch.nn.CTCLoss), logits)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_drop_in_asks_what_frames_mean_that_do_not_sum_to_one(device, compiles):
    def loss(scores, normalize):
        return seqkern.torch.CTCLoss(normalize=normalize)(scores, torch.tensor([[1]]), [2], [1])

    loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
    scores = (0.5 / torch.tensor([[[0.8, 0.2]]] * 2, device=device)).log()
    with pytest.raises(ValueError, match=r"frame 0 of item 0 add up to 3.125, .*normalize=True.*normalize=False"):
        loss(scores, None)
    assert loss(scores, False).item() == pytest.approx(-2.2380, abs=1e-4)
    assert loss(scores, True).item() == pytest.approx(0.0408, abs=1e-4)


def test_the_drop_in_checks_only_an_item_s_own_frames_and_lets_nan_through(device):
    log_probs = randn(9, 3, 5, device=device).log_softmax(2)
    log_probs[5:, 1], log_probs[2, 2, 3] = 0, torch.nan
    arguments = log_probs, torch.tensor(PADDED), LENGTHS, COUNTS
    assert seqkern.torch.ctc_loss(*arguments, reduction="none").isnan().tolist() == [False, False, True]
    log_probs[4, 1] = -torch.inf
    with pytest.raises(ValueError, match="frame 4 of item 1 add up to 0,"):
        seqkern.torch.ctc_loss(*arguments)


@pytest.mark.parametrize("classes", [5, 6000])
def test_the_drop_in_takes_rounded_log_probabilities_as_pytorch_does(device, classes):
    log_probs = (randn(9, 3, classes, device=device) / 100).bfloat16().log_softmax(2)
    arguments = torch.tensor(PADDED, device=device), LENGTHS, COUNTS
    expected = functional.ctc_loss(log_probs.double(), *arguments)
    assert_within(seqkern.torch.ctc_loss(log_probs, *arguments), expected, 1e-5)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_the_drop_in_is_captured_with_lengths_on_the_host(kind):
    log_probs = randn(9, 3, 5, device="cuda").log_softmax(2)
    arguments = log_probs, torch.tensor(PADDED, device="cuda"), kind(LENGTHS), kind(COUNTS)
    seqkern.torch.ctc_loss(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = seqkern.torch.ctc_loss(*arguments)
    log_probs.copy_((3 * log_probs).log_softmax(2))
    graph.replay()
    assert_within(loss, functional.ctc_loss(log_probs.double(), *arguments[1:]), 1e-5)
    log_probs[0, 0] += 1
    graph.replay()
    assert loss.isnan()


def test_the_drop_in_lets_an_infeasible_item_be_infinite_and_refuses_a_bad_reduction():
    arguments = randn(3, 3, 5).log_softmax(2), torch.tensor(PADDED), [3, 3, 3], COUNTS
    assert seqkern.torch.ctc_loss(*arguments, reduction="none").isinf().tolist() == [True, False, False]
    with pytest.raises(ValueError, match="ctc_loss: reduction is 'average'"):
        seqkern.torch.ctc_loss(*arguments, reduction="average")


def test_the_drop_in_refuses_a_batch_of_targets_for_one_item():
    with pytest.raises(ValueError, match="ctc_loss: labels has 3 items, expected the 1 of logits"):
        seqkern.torch.ctc_loss(randn(9, 5), torch.tensor(PADDED), [9], [3])


@pytest.mark.usefixtures("cuda")
def test_the_drop_in_takes_targets_and_lengths_from_another_device():
    logits = randn(9, 3, 5)
    arguments = (torch.tensor(values, device="cuda") for values in (PADDED, LENGTHS, COUNTS))
    assert_within(
        seqkern.torch.ctc_loss(logits, *arguments, reduction="none", normalize=True), pytorch_losses(logits), 1e-5
    )


def test_the_manual_s_way_to_text_adds_no_unknown_tokens_and_keeps_double_letters(tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "l": 4}')
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    labels, counts = sk.ctc_greedy_decode(torch.eye(5)[[3, 4, 4, 0, 4, 2, 3, 0], None], blank=0)
    rows = [row[:count] for row, count in zip(labels.tolist(), counts.tolist(), strict=True)]
    assert tokenizer.batch_decode(rows, group_tokens=False) == ["all a"]


def small_ctc_model(family, reduction):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 16}
    config = getattr(transformers, f"{family}Config")(**sizes, **convolutions, ctc_loss_reduction=reduction)
    torch.manual_seed(0)
    return getattr(transformers, f"{family}ForCTC")(config).eval()


def test_any_negative_label_pads_for_releases_without_a_loss_function(monkeypatch):
    monkeypatch.setattr(_ctc, "LOSS_MAPPING", {})
    model, audio = small_ctc_model("Wav2Vec2", "mean"), randn(2, 200)
    expected = model(audio, labels=torch.tensor([[5, 5, 9], [7, -100, -100]])).loss
    found = seqkern.transformers.patch(model)(audio, labels=torch.tensor([[5, 5, 9], [7, -1, -100]])).loss
    assert_within(found, expected, 1e-5)


# WavLM has attention code of its own, so only its loss changes.
@pytest.mark.parametrize(("family", "reduction"), [("Wav2Vec2", "mean"), ("Hubert", "sum"), ("WavLM", "sum")])
def test_a_patched_ctc_head_has_the_same_loss_and_gradients(device, family, reduction, native_calls):
    plain = small_ctc_model(family, reduction).to(device)
    patched = copy.deepcopy(seqkern.transformers.patch(seqkern.transformers.patch(copy.deepcopy(plain))))
    assert patched.state_dict().keys() == plain.state_dict().keys()
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    audio = randn(2, 200, device=device)
    mask = (torch.arange(200) < torch.tensor([[200], [120]])).long().to(device)
    labels = torch.tensor([[5, 5, 9, 1], [7, -100, 3, -100]], device=device)
    for options in ({"attention_mask": mask}, {"return_dict": False}):
        losses = [model(audio, labels=labels, **options)[0] for model in (patched, plain)]
        assert_within(*losses, 1e-5)
        gradients = map(torch.autograd.grad, losses, (patched.lm_head.weight, plain.lm_head.weight))
        assert_within(*(gradient for (gradient,) in gradients), 2e-4)
    assert patched(audio).loss is None
    assert sum(call.startswith("ctc_loss") for call in native_calls()) == 2
