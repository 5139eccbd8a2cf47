"""patch(linear=): which layers reach our matmul, what `report` says of them, and that the model stays what it was."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import seqkern as sk
from seqkern.transformers import _speed, patch, report
from support.architectures import inputs_for, tiny_model
from support.language_models import assert_same, is_fused, labelled, language_model, pair, step
from support.tensors import assert_within


def products(native_calls):
    return sum(call.startswith("matmul") for call in native_calls())


def lines(model, kind):
    return {layer.name: layer for layer in report(model) if layer.kind == kind}


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "wav2vec2"])
def test_each_layer_that_is_reported_makes_one_product(device, architecture, native_calls):
    theirs = tiny_model(architecture, "eager").to(device)
    ours = patch(copy.deepcopy(theirs), linear=True)
    inputs = {name: tensor.to(device) for name, tensor in inputs_for(theirs, "none").items()}
    assert_within(ours(**inputs)[0], theirs(**inputs)[0], 2e-5)
    assert products(native_calls) == len(lines(ours, "linear")) > 8
    assert all(layer.on_seqkern for layer in lines(ours, "linear").values())
    patch(ours, linear=False)(**inputs)
    assert products(native_calls) == 0
    assert all("linear=False" in layer.reason for layer in lines(ours, "linear").values())


@pytest.fixture
def processor(monkeypatch):
    """Gives a function that makes the rules see another processor."""

    def forget():
        _speed._lead_on.cache_clear()
        _speed._why_behind_on.cache_clear()

    def pretend(vendor, isa, best):
        narrow_types = [] if best == "avx2" else [torch.bfloat16]
        monkeypatch.setattr(_speed, "_is_mkl_on_amd", lambda: vendor == "AMD")
        monkeypatch.setattr(_speed, "get_cpu_isa", lambda: isa)
        monkeypatch.setattr(_speed, "cpu_isas", lambda: [best])
        monkeypatch.setattr(_speed, "onednn_multiplies", narrow_types.__contains__)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2" if best == "avx2" else "AVX512")
        forget()

    yield pretend
    forget()


@torch.no_grad()
@pytest.mark.parametrize(
    ("vendor", "isa", "best", "dtype", "rows", "is_ours"),
    [
        ("AMD", "avx512_bf16", "avx512_bf16", torch.float32, 64, True),
        ("AMD", "avx512_bf16", "avx512_bf16", torch.bfloat16, 64, False),
        ("AMD", "avx512_bf16", "avx512_bf16", torch.bfloat16, 2, True),
        ("AMD", "avx512", "avx512_bf16", torch.bfloat16, 2, False),
        ("AMD", "avx2", "avx512_bf16", torch.float32, 64, False),
        ("AMD", "generic", "avx2", torch.float32, 64, False),
        ("Intel", "avx2", "avx2", torch.bfloat16, 64, True),
        ("Intel", "avx2", "avx2", torch.bfloat16, 1, False),
        ("Intel", "amx", "amx", torch.float32, 64, False),
        ("Intel", "amx", "amx", torch.float32, 2, True),
    ],
)
def test_by_default_only_faster_products_are_ours(vendor, isa, best, dtype, rows, is_ours, processor, native_calls):
    model = language_model("llama")
    model.lm_head, model.small = nn.Linear(1024, 1024, dtype=dtype), nn.Linear(8, 8, dtype=dtype)
    patch(model)
    processor(vendor, isa, best)
    model.lm_head(torch.ones(rows, 1024, dtype=dtype))
    model.small(torch.ones(rows, 8, dtype=dtype))
    assert products(native_calls) == is_ours
    assert lines(model, "linear")["lm_head"].on_seqkern == is_ours
    assert lines(model, "linear")["small"].reason


def test_a_loss_is_left_to_faster_instructions():
    ours, theirs = pair()
    sk.set_cpu_isa("generic")
    try:
        assert_same(step(ours), step(theirs))
    finally:
        sk.set_cpu_isa(None)
    assert "generic" in lines(ours, "loss")["lm_head"].reason


def test_layers_with_code_of_their_own_keep_it():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    theirs = language_model("llama")
    mlp = theirs.model.layers[0].mlp
    theirs.lm_head.__class__ = mlp.up_proj.__class__ = Doubled
    ours = copy.deepcopy(theirs)
    for model in (ours, theirs):
        model.model.layers[0].mlp.down_proj.forward = torch.tanh
    patch(ours, linear=True)
    for model in (ours, theirs):
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(model.model.layers[0].mlp.gate_proj)
    assert_same(step(ours), step(theirs))
    reasons = {name.removeprefix("model.layers.0.mlp."): layer.reason for name, layer in lines(ours, "linear").items()}
    assert reasons["up_proj"] == lines(ours, "loss")["lm_head"].reason == "Doubled has a forward of its own"
    assert reasons["gate_proj"] == "its weight is parametrized"
    assert reasons["down_proj"] == "other code has replaced its forward"


def test_the_result_is_laid_out_as_pytorchs_is():
    x = torch.randn(5, 32, 3).permute(2, 0, 1)
    found, expected = (model.lm_head(x) for model in pair())
    assert found.stride() == expected.stride()
    assert_within(found, expected, 2e-5)


def test_a_wrong_input_is_still_refused():
    layer = pair()[0].lm_head
    for x in (torch.ones(2, 5), torch.ones(2, 32, dtype=torch.float64), torch.ones(())):
        with pytest.raises(RuntimeError):
            layer(x)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(copier):
    ours, theirs = pair()
    step(ours)
    twin = copier(ours)
    for weight in ours.parameters():
        weight.data.zero_()
    assert_same(step(twin), step(theirs))
    assert is_fused(twin)
    assert all(layer.on_seqkern for layer in report(twin))


def test_a_patched_model_is_saved_as_before(tmp_path):
    for name, model in zip(("ours", "theirs"), pair(tie_word_embeddings=True), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "theirs").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()


def test_modules_keep_their_classes_and_are_freed_at_once():
    ours, theirs = pair()
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    step(ours)
    gc.collect()
    gc.disable()
    try:
        output = ours(**labelled(ours))
        alive = [weakref.ref(each) for each in (ours.lm_head.weight, output.logits._source.formula.weight)]
        del ours, output
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_a_replica_of_data_parallel_uses_its_own_weights():
    layer = pair()[0].lm_head
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(3, 32), None
    assert replica(torch.ones(2, 32)).tolist() == [[32] * 3] * 2


@torch.no_grad()
def test_offloaded_layers(native_calls):
    accelerate = pytest.importorskip("accelerate")
    theirs = language_model("llama")
    ours = patch(accelerate.cpu_offload(copy.deepcopy(theirs), torch.device("cpu")), linear=True)
    assert_within(*(model(**labelled(theirs)).loss for model in (ours, theirs)), 2e-5)
    assert products(native_calls) == len(lines(ours, "linear"))


@pytest.mark.filterwarnings("ignore:seqkern does not run")
def test_linear_true_takes_a_model_with_its_own_attention():
    ours, theirs = pair("bloom")
    assert_same(step(ours), step(theirs))
    assert {(layer.kind, layer.on_seqkern) for layer in report(ours)} == {
        ("attention", False),
        ("linear", True),
        ("loss", True),
    }


def test_the_printed_report_has_a_line_for_all_layers_of_a_name():
    ours, theirs = pair()
    printed = [line.split() for line in str(report(ours)).splitlines()]
    assert ["model.layers.*.self_attn", "2", "attention", "seqkern"] in printed
    assert printed[-1][:5] == ["lm_head", "1", "loss", "not", "known"]
    assert not any(layer.on_seqkern or not layer.reason for layer in report(theirs))


@pytest.mark.parametrize("option", ["linear", "loss"])
def test_a_wrong_option_changes_nothing(option):
    model = language_model("llama")
    with pytest.raises(TypeError, match=f"^patch: {option} is 'no'"):
        patch(model, **{option: "no"})
    assert not any(layer.on_seqkern for layer in report(model))
