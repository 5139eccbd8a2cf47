"""Training a patched model with PEFT, checkpointing, autocast, torch.compile, Trainer, DDP and FSDP."""

import copy

import pytest
import torch
import transformers as hf

from seqkern.transformers import patch
from support.language_models import assert_same, gradients, is_fused, labelled, language_model, pair, step
from support.ranks import Ranks
from support.tensors import assert_within


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    ("settings", "should_fuse"),
    [({}, True), ({"modules_to_save": ["lm_head"]}, True), ({"target_modules": ["q_proj", "lm_head"]}, False)],
    ids=["frozen head", "copied head", "adapted head"],
)
@pytest.mark.filterwarnings("ignore")
def test_peft(is_patched_first, settings, should_fuse):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))

    plain = language_model("llama")
    ours, theirs = copy.deepcopy(plain), adapted(plain)
    ours = adapted(patch(ours, linear=True)) if is_patched_first else patch(adapted(ours), linear=True)
    assert_same(step(ours), step(theirs))
    assert is_fused(ours) == should_fuse
    assert_same(*(step(model.merge_and_unload().requires_grad_()) for model in (ours, theirs)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    ours, theirs = pair()
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same(step(ours), step(theirs))
    assert is_fused(ours)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_without_the_patch(device, architecture, autocast):
    def narrow_step(model):
        model = model if autocast else model.bfloat16()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = model(**labelled(model))
        output.loss.backward()
        return output.loss, output.logits[:, :6], gradients(model)

    ours, theirs = pair(architecture, device)
    loss, gradient = step(theirs)
    found, expected = narrow_step(ours), narrow_step(theirs)
    assert is_fused(ours) == (device == "cpu")
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_within(found[0], loss, 1e-2)
    assert (found[2] - gradient).norm() < 1.5 * (expected[2] - gradient).norm()


@pytest.mark.parametrize(("linear", "dynamic"), [(True, False), (None, True)])
def test_a_whole_graph_compiles(linear, dynamic):
    theirs = language_model("llama", num_hidden_layers=1)
    ours = patch(copy.deepcopy(theirs), linear=linear)
    for model in (ours, theirs):
        del model.model.layers[0]  # It would take long to trace, and the head is a linear layer too.
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same(step(ours), step(theirs))


def test_a_compiled_model_fuses_its_loss_and_stays_whole_without_labels():
    graphs = []
    ours, theirs = pair(num_hidden_layers=0)
    ours.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    ours(labelled(ours)["input_ids"])
    assert len(graphs) == 1
    assert_same(step(ours), step(theirs))
    assert is_fused(ours)


@pytest.mark.filterwarnings("ignore")
def test_trainer_accumulates_gradients(tmp_path):
    def trained(model, **options):
        inputs = labelled(model)
        items = [{name: tensor[index % 3] for name, tensor in inputs.items()} for index in range(8)]
        arguments = hf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.5,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        loss = hf.Trainer(model, arguments, train_dataset=items).train().training_loss
        return torch.tensor(loss), torch.nn.utils.parameters_to_vector(model.parameters())

    ours, theirs = pair()
    assert_same(trained(ours), trained(theirs))
    assert is_fused(ours)
    # Under mixed precision, accelerate converts every output to float32.
    assert_within(*(trained(model, bf16=True)[0] for model in (ours, theirs)), 2e-2)
    assert is_fused(ours)


def parallel_steps(group, way):
    """Each rank has other labels. Returns ours and theirs, and whether our loss was fused."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    models, results = pair(tie_word_embeddings=way != "fsdp"), []
    for model in models:
        inputs = labelled(model)
        inputs["labels"] = inputs["labels"].roll(group.rank(), 0)
        if way == "fsdp":
            mesh = DeviceMesh.from_group(group, "cpu")
            fully_shard(model.lm_head, mesh=mesh)
            wrapped = fully_shard(model, mesh=mesh)
        else:
            wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group, **{way: True})
        for _ in range(2):
            model.zero_grad()
            wrapped(**inputs).loss.backward()
        parts = [weight.grad.full_tensor() if way == "fsdp" else weight.grad for weight in model.parameters()]
        results.append(torch.cat([part.flatten() for part in parts]).numpy())
    return *results, is_fused(models[0])


def test_data_parallel_ranks(tmp_path):
    with Ranks(tmp_path, 2) as ranks:
        for way in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph", "fsdp"):
            for ours, theirs, was_fused in ranks.run(2, parallel_steps, way):
                assert_within(torch.from_numpy(ours), torch.from_numpy(theirs), 2e-5)
                assert was_fused, way
