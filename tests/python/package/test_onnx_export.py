"""`torch.onnx.export`, run by ONNX Runtime at other sizes than the example's."""

import pytest
import torch
import transformers as hf

import seqkern as sk
from seqkern.transformers import patch
from support.tensors import RESULT_BOUND, assert_within, randn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

ANY = torch.export.Dim.DYNAMIC


class Module(torch.nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, inputs):
        return self.function(*inputs)


def exported(module, example, dynamic=None):
    """Gives a function that runs the file's standard operators."""
    shapes = dynamic and ([dict.fromkeys(dims, ANY) for dims in dynamic],)
    model = torch.onnx.export(module.eval(), (list(example),), dynamic_shapes=shapes, verbose=False).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(*inputs):
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.as_tensor(result) for result in session.run(None, feed)]

    return run


def check(function, make_inputs, sizes, dynamic):
    run = exported(Module(function), make_inputs(*sizes[0]), dynamic)
    for inputs in (make_inputs(*size) for size in sizes):
        for found, expected in zip(run(*inputs), function(*inputs), strict=True):
            assert found.dtype == expected.dtype
            assert torch.equal(found.isneginf(), expected.isneginf())
            assert_within(
                found.nan_to_num(torch.nan, None, 0), expected.nan_to_num(0, None, 0), RESULT_BOUND.get(found.dtype, 0)
            )


def test_attention():
    def function(q, k, v, bias, lengths):
        q = q.transpose(1, 2)
        band = {"causal": True, "window": (3, None), "kv_lengths": lengths, "q_offset": "last"}
        out, lse = sk.attention(q, k, v, mask=bias, softcap=2.0, return_lse=True, **band)
        is_real = (torch.arange(k.size(2)) < lengths.view(-1, 1, 1, 1)) & (bias > -1)
        other = sk.attention(q, k, v, mask=is_real, scale=[0.5, 0.1, -1, 0], return_lse=True)
        shared = (x[:1].nan_to_num().half() for x in (k, v))
        narrow = sk.attention(q.half(), *shared, window=2, q_offset=1)
        return (
            out.transpose(1, 2).view(*q.shape[::2], -1),
            lse,
            narrow,
            *sk.merge_attention(*zip((out, lse), other, strict=True)),
        )

    def inputs(batch, queries, keys):
        lengths = torch.tensor([keys, 2, 0][:batch])
        is_unused = (torch.arange(keys) >= lengths.view(-1, 1, 1)).unsqueeze(-1)
        k, v = (randn(batch, 2, keys, size, seed=size).masked_fill(is_unused, torch.nan) for size in (4, 3))
        bias = randn(queries, keys)
        return randn(batch, queries, 4, 4), k, v, bias.masked_fill(bias > 1, -torch.inf), lengths

    check(function, inputs, [(2, 5, 7), (3, 9, 9), (1, 1, 12)], [(0, 1), (0, 2), (0, 2), (0, 1), (0,)])


def test_attention_with_blocks_a_bias_and_sinks():
    def function(q, k, visible, lengths):
        bias, sinks = torch.tensor([[0.5, -torch.inf, 1, 0, 2], [3, 2, 0, -1, 1]]), torch.tensor([1, -torch.inf])
        options = {"kv_lengths": lengths, "q_offset": "last", "return_lse": True}
        return sk.attention(q, k, k, mask=sk.BlockMask(visible, (2, 3)), distance_bias=bias, sinks=sinks, **options)

    def inputs(batch, queries, keys):
        visible = randn((queries + 1) // 2, (keys + 2) // 3) > -0.5
        return (
            randn(batch, 2, queries, 4),
            randn(batch, 1, keys, 4, seed=1),
            visible,
            torch.tensor([keys, 2, 0][:batch]),
        )

    check(function, inputs, [(2, 5, 7), (3, 9, 12), (1, 1, 3)], [(0, 2), (0, 2), (0, 1), (0,)])


def test_longformer():
    def function(x, is_global, mask):
        roles = {"is_global": is_global, "mask": mask, "return_lse": True}
        twins = {"global_q": x[:, :, :3].cos(), "compact_global_q": True, "global_k": x.sin()}
        return *sk.longformer_attention(x, x * 2, x, window=3, **roles, **twins), sk.longformer_attention(
            x, x, x, window=10**9
        )

    def inputs(batch, tokens, places):
        is_global = torch.zeros(batch, tokens, dtype=torch.long)
        is_global[0, places] = is_global[-1, places[1:]] = 1
        return (
            randn(batch, 2, tokens, 4),
            is_global,
            (torch.arange(tokens) < torch.tensor([[tokens], [5], [0]]))[:batch],
        )

    check(function, inputs, [(2, 9, [1, 4]), (3, 70, [0, 17, 69]), (2, 32, []), (1, 3, [2])], [(0, 2), (0, 1), (0, 1)])


def test_softmax_and_matmul():
    def function(x, y):
        masked = x.masked_fill(x[..., :1] + x > 1, -torch.inf)
        small_x, small_y = (x * 40).clamp(-99, 99).to(torch.int8), (y * 30 + 128).clamp(0, 255).to(torch.uint8)
        points = {"x_zero_point": 3, "y_zero_point": [128, 120, 130]}
        return (
            sk.softmax(masked, inf_as_zero=True, logit_scale=y[0, 0].abs(), src_scale=3.0, dst_scale=2.0),
            sk.log_softmax(x, 0),
            sk.softmax(small_x, logit_scale=1 / 40, dst_scale=1 / 300, dtype=torch.uint8),
            sk.matmul(x, y, scale=y[0], bias=[1.0, 2, 3]),
            sk.matmul(x.half(), x.half(), trans_x=True, dtype=torch.float32),
            sk.matmul(y[:, 0], x, trans_y=True, scale=2.0),
            sk.matmul(small_x, small_y, dtype=torch.int32, **points),
            sk.matmul(small_x, small_y, dtype=torch.int8, scale=1 / 16, out_zero_point=-5, **points),
        )

    check(function, lambda *shape: (randn(*shape, 4), randn(4, 3, seed=1)), [(2, 5), (3, 1)], [(0, 1), ()])


@pytest.mark.parametrize(
    ("message", "function"),
    [
        (
            "attention: dropout is given, expected none for ONNX",
            lambda x: sk.attention(x, x, x, dropout=sk.Dropout(0.1, 1)),
        ),
        ("attention: pages is given", lambda x: sk.attention(x, x, x, pages=[[0]], kv_lengths=[3])),
        ("attention: k_scale is given", lambda x: sk.attention(x, x.char(), x.char(), k_scale=0.5)),
        ("an element for each block", lambda x: sk.attention(x, x, x, mask=sk.BlockMask(x > 0, 2))),
        ("attention: mask has type torch.int64", lambda x: sk.attention(x, x, x, mask=x.long())),
        ("attention: q_offset is not given", lambda x: sk.attention(x[:, :, :2], x, x, causal=True, kv_lengths=[3])),
        ("softmax: post_ops is given", lambda x: sk.softmax(x, post_ops=[sk.Eltwise("tanh")])),
    ],
)
def test_what_cannot_be_exported_is_named(message, function):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        exported(Module(function), [randn(1, 1, 4, 4)])


SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, initializer_range=0.3)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**SIZES, initializer_range=0.3, num_key_value_heads=2, use_cache=False)
    ),
    "longformer": lambda: hf.LongformerForMaskedLM(
        hf.LongformerConfig(**SIZES, initializer_range=0.3, attention_window=8)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_matches_the_unpatched_one(name):
    torch.manual_seed(0)
    model = MODELS[name]().eval()

    def logits(ids, mask):
        others = {"global_attention_mask": (ids % 7 == 0).long()} if name == "longformer" else {}
        return model(input_ids=ids, attention_mask=mask, **others).logits

    batches = [
        (
            torch.randint(3, 50, (len(lengths), max(lengths))),
            (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long(),
        )
        for lengths in ([11, 6], [40, 33, 2], [16])
    ]
    with torch.no_grad():
        expected = [logits(*batch) for batch in batches]
    patch(model, linear=name == "bert" or None)
    run = exported(Module(logits, model), batches[0], [(0, 1)] * 2)
    for (ids, mask), theirs in zip(batches, expected, strict=True):
        assert_within(run(ids, mask)[0][mask == 1], theirs[mask == 1], 2e-5)
