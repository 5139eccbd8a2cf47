"""patch(loss=True): a language model's loss and gradients stay the same, whatever a program does with its logits."""

import copy
import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import seqkern as sk
from seqkern.transformers import patch
from support.architectures import VOCABULARY
from support.language_models import (
    TEXT_MODELS,
    assert_same,
    gradients,
    is_fused,
    labelled,
    language_model,
    loss_line,
    pair,
    step,
)
from support.tensors import assert_within

# Plain; tied with Conv1D; capped; scaled; a masked model with a bias; a constant bias; an auxiliary loss.
FUSED = ["llama", "gpt2", "gemma2", "cohere", "bert", "bart", "mixtral"]
SETTINGS = {"gemma2": {"final_logit_softcapping": 2.0}, "mixtral": {"output_router_logits": True}}
CHOSEN = os.environ.get("SEQKERN_TEST_ARCHITECTURES", ",".join(FUSED))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", TEXT_MODELS if CHOSEN == "all" else CHOSEN.split(","))
def test_architecture(architecture):
    def loss_and_logits(model):
        outputs = []
        loss, gradient = step(model, lambda output: outputs.append(output) or output.loss)
        return loss, gradient, outputs[0]

    try:
        theirs = language_model(architecture, **SETTINGS.get(architecture, {}))
        if architecture == "bart":
            theirs.final_logits_bias.normal_()
        ours = copy.deepcopy(theirs)
        *expected, their_output = loss_and_logits(theirs)
        assert all(part.isfinite().all() for part in expected)
    except Exception as error:
        if architecture in FUSED:
            raise
        pytest.skip(f"cannot be trained: {error!r:.200}")
    *found, output = loss_and_logits(patch(ours, linear=True))
    assert architecture not in FUSED or is_fused(ours)
    assert_same(found, expected, 2e-4)
    is_real = labelled(ours)["labels"] != -100
    if their_output.logits.shape[:2] == is_real.shape:
        assert_within(output.logits[is_real], their_output.logits[is_real], 2e-4)


def test_no_logits_are_computed(native_calls):
    ours, theirs = pair(tie_word_embeddings=True)
    patch(ours, linear=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        found = step(ours)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert products
    assert not any(VOCABULARY in shape for event in products for shape in event.input_shapes)
    assert any(call.startswith("linear_cross_entropy") for call in native_calls())
    assert_same(found, step(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(57)},
        {"shift_labels": torch.arange(36).view(3, 12)},
        {"logits_to_keep": 7, "labels": torch.arange(21).view(3, 7)},
        {"ignore_index": 5, "labels": torch.arange(36).view(3, 12) % 7},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_the_loss(options):
    ours, theirs = pair()
    assert_same(step(ours, **options), step(theirs, **options))
    assert is_fused(ours)


def test_a_batch_without_labelled_tokens_has_pytorchs_loss():
    loss, gradient = step(pair()[0], labels=torch.full((3, 12), -100))
    assert loss.isnan()
    assert not gradient.any()


class Reversed(torch.autograd.Function):
    """Looks like a copy from below autograd."""

    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten().clamp(max=31), **options)


def overwritten(logits, labels):
    doubled = logits * 2
    logits[..., 3] = 0
    return entropy(doubled, labels) + entropy(logits, labels)


LOSSES = {
    "shifted": (True, lambda z, y: entropy(z[:, :-1].contiguous().double(), y[:, 1:])),
    "smoothed sum": (True, lambda z, y: entropy(z, y, label_smoothing=0.1, reduction="sum")),
    "weighted tokens": (True, lambda z, y: (entropy(z, y, reduction="none") * torch.arange(36)).mean()),
    "capped and scaled": (True, lambda z, y: entropy(3 * (2 * z / 5).tanh() / 0.5, y)),
    "twice": (True, lambda z, y: entropy(z, y) + entropy(z / 2, y)),
    "capped twice": (False, lambda z, y: entropy(z.tanh().tanh(), y)),
    "shifted after a scale": (False, lambda z, y: entropy(z * 2 + torch.arange(64.0) / 9, y)),
    "negated": (False, lambda z, y: entropy(z * -1, y)),
    "fewer classes": (False, lambda z, y: entropy(z[..., :40], y)),
    "other classes": (False, lambda z, y: entropy(z.view(-1, 32), y.repeat(1, 2))),
    "weighted classes": (False, lambda z, y: entropy(z, y, weight=torch.arange(64.0))),
    "probabilities": (False, lambda z, _: functional.cross_entropy(z.flatten(0, 1), torch.eye(64)[:36])),
    "classes first": (False, lambda z, y: functional.cross_entropy(z.mT, y)),
    "in place": (False, lambda z, y: entropy(z.mul_(3).unsqueeze_(0), y)),
    "overwritten": (False, overwritten),
    "own gradient": (False, lambda z, y: entropy(Reversed.apply(z), y)),
    "half detached": (False, lambda z, y: entropy(z.detach(), y) * z.square().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_we_have_never_seen(name):
    should_fuse, loss = LOSSES[name]
    models = pair()
    for model in models:
        model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    assert_same(*map(step, models))
    assert is_fused(models[0]) == should_fuse
    assert should_fuse or "its logits go to" in loss_line(models[0]).reason


READERS = {
    "attribute": lambda output: output.loss + output.logits[:, :6].logsumexp(-1).square().mean(),
    "index": lambda output: output[0] * output[1][:, :6].sum(),
    "iteration": lambda output: sum(
        each[..., :1, :].sum() for each in output.values() if torch.is_tensor(each) and each.dim()
    ),
    "function": lambda output: output.loss + Reversed.apply(output["logits"])[:, :6].square().mean(),
    "seqkern": lambda output: output.loss + sk.softmax(output.logits)[0, 0, 0],
    "compiled": lambda output: torch.compile(lambda z: z[:, :6].square().mean(), backend="aot_eager")(output.logits),
}


@pytest.mark.parametrize("name", READERS)
def test_logits_that_are_read_have_their_gradient(name):
    assert_same(*(step(model, READERS[name]) for model in pair()))


def test_a_tuple_has_the_logits():
    assert_same(*(step(model, lambda out: out[0] + out[1][:, :6].sum(), return_dict=False) for model in pair()))


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


EXPORTS = {
    "numpy": lambda logits: torch.from_numpy(logits.detach().numpy()),
    "array": lambda logits: torch.from_numpy(np.asarray(logits.data)),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "dlpack": lambda logits: torch.from_dlpack(logits.detach()),
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "save": saved,
    "deep copy": lambda logits: copy.deepcopy(logits.detach()),
    "inference": torch.inference_mode()(lambda logits: logits.float().cpu() + 0),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_logits_read_after_the_weights_have_changed_are_the_old_ones(name):
    def late_logits(model):
        output = model(**labelled(model))
        output.loss.backward()
        for weight in model.parameters():
            weight.data -= weight.grad  # No version counter notices this.
        return EXPORTS[name](output.logits)[:, :6]

    assert_within(*map(late_logits, pair()), 2e-5)


@pytest.mark.parametrize("way", ["retain_grad", "hook", "grad", "module hook", "backward hook"])
def test_the_gradient_of_the_logits_can_be_seen(way):
    def seen(model):
        found = []
        if way == "module hook":
            model.lm_head.register_forward_hook(lambda _, __, logits: logits.register_hook(found.append) and None)
        if way == "backward hook":
            model.lm_head.register_full_backward_hook(lambda _, __, dlogits: found.extend(dlogits))
        output = model(**labelled(model))
        if way == "retain_grad":
            output.logits.retain_grad()
        if way == "hook":
            output.logits.register_hook(lambda gradient: found.append(gradient) or 2 * gradient)
        if way == "grad":
            found += torch.autograd.grad(output.loss, output.logits, retain_graph=True)
        output.loss.backward()
        return found[0] if found else output.logits.grad, gradients(model)

    assert_same(*map(seen, pair()))


def test_a_hook_may_replace_the_logits():
    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.roll(1, -1))
    assert_same(*map(step, models))


def test_logits_are_plain_outside_a_training_step():
    ours = pair()[0]
    inputs = labelled(ours)
    assert type(ours(inputs["input_ids"]).logits) is torch.Tensor
    assert type(patch(copy.deepcopy(ours), loss=False)(**inputs).logits) is torch.Tensor
    with torch.no_grad():
        assert type(ours(**inputs).logits) is torch.Tensor
    assert type(ours.eval()(**inputs).logits) is torch.Tensor


def test_a_program_that_always_trains_on_its_logits_stops_paying_twice(native_calls):
    ours = pair()[0]
    fused = []
    for _ in range(5):
        step(ours, READERS["attribute"])
        fused.append(any(call.startswith("linear_cross_entropy") for call in native_calls()))
    assert fused == [True, True, True, False, False]
    assert "other losses" in loss_line(ours).reason


def test_a_head_in_a_checkpoint_runs_the_same_twice():
    def forward(model, labels):
        def loss_of(states):
            return entropy(model.lm_head(states), labels)

        loss = checkpoint(loss_of, model.model(labels).last_hidden_state, use_reentrant=False)
        loss.backward()
        return loss, gradients(model)

    assert_same(*(forward(model, torch.arange(36).view(3, 12)) for model in pair()))


def test_a_loss_in_a_checkpoint_whose_logits_are_read_before_the_backward():
    def loss_of(output):
        logits = output.logits.flatten(0, 1)
        loss = checkpoint(functional.cross_entropy, logits, torch.arange(len(logits)) % 7, use_reentrant=False)
        return loss + logits.detach().mean()

    ours, theirs = pair()
    assert_same(step(patch(ours), loss_of), step(theirs, loss_of))


def test_data_may_be_assigned_to_and_from_the_logits():
    def loss_of(output):
        kept = torch.empty(0)
        kept.data = output.logits.data
        output.logits.data = output.logits.data / 2
        logits = output.logits.flatten(0, 1)
        return functional.cross_entropy(logits, torch.arange(len(logits)) % 7) + kept.square().mean()

    ours, theirs = pair()
    assert_same(step(patch(ours), loss_of), step(theirs, loss_of))


def test_a_tensor_that_took_the_logits_as_its_data_says_what_to_do():
    ours, kept = pair()[0], torch.empty(0)
    kept.data = ours(**labelled(ours)).logits
    for use in (torch.sum, torch.clone, torch.Tensor.tolist, torch.Tensor.zero_):
        with pytest.raises(RuntimeError, match=r"Pass `logits \+ 0`"):
            use(kept)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)], ids=str)
def test_on_a_gpu_only_many_logits_are_fused(cuda, dtype, bound):
    ours, theirs = (model.to(dtype) for model in pair(device="cuda", vocab_size=2**15))
    for batch, should_fuse in [(2, False), (16, True)]:
        ids = torch.arange(batch * 128, device="cuda").view(batch, 128)
        inputs = {"input_ids": ids, "labels": ids, "attention_mask": None}
        assert_same(step(ours, **inputs), step(theirs, **inputs), bound)
        assert is_fused(ours) == should_fuse
