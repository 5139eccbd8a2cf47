"""seqkern.flash_attn, against each sequence alone in float64."""

import inspect
import itertools
import math

import pytest
import torch

from seqkern import flash_attn as fa
from seqkern._packed.flash import FixedOrder
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, randn, widened

SLOPES = randn(4, 4).abs() / 4
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "window_size": (3, 5), "softmax_scale": 0.2},
    {"window_size": (2, 1), "softcap": 1.5},
    {"window_size": (-1, 2), "softcap": -1.0},
    {"alibi_slopes": SLOPES[0]},
    {"alibi_slopes": SLOPES[0], "window_size": (2, 3), "softcap": 1.5},
    {"alibi_slopes": SLOPES, "causal": True},
]
Q_STARTS, KV_STARTS = [0, 5, 5, 6, 20], [0, 9, 11, 18, 27]
LENGTHS, CAPACITY, PAGE = [0, 7, 13], 16, 4


def alone(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """Takes and gives (tokens, heads, channels), and also gives lse as (heads, tokens)."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.size(2) ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap > 0 else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.cpu().double().view(-1, 1, 1) * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    weights = scores.exp().masked_fill((ahead < -left) | (ahead > (0 if causal else right)), 0)
    sums = weights.sum(2, keepdim=True)
    return torch.einsum("hqk,khd->qhd", weights / sums.where(sums > 0, 1), v), sums[..., 0].log()


def for_items(options, items):
    """Keeps the slopes of a number of items, or gives those of one."""
    slopes = options.get("alibi_slopes")
    return options | {"alibi_slopes": slopes[items]} if slopes is not None and slopes.dim() == 2 else options


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def tensors(*shapes, **keywords):
    return [randn(*shape, seed=seed, **keywords) for seed, shape in enumerate(shapes)]


def assert_agree(found, expected, inputs=(), wide=()):
    """Compares (out, lse), and the gradients of both sets of inputs."""
    kind, dout = found[0].dtype, randn(*found[0].shape, seed=9).bfloat16()
    assert found[0].is_contiguous()
    assert_within(found[0], expected[0], RESULT_BOUND[kind])
    torch.testing.assert_close(found[1].cpu().double(), expected[1], atol=RESULT_BOUND[kind], rtol=RESULT_BOUND[kind])
    if inputs:
        both = (torch.autograd.grad(out, x, dout.to(out)) for out, x in [(found[0], inputs), (expected[0], wide)])
        for pair in zip(*both, strict=True):
            assert_within(*pair, GRADIENT_BOUND[kind])


def test_the_arguments_come_in_flash_attentions_order():
    scores = "softmax_scale causal window_size softcap"
    training = f"dropout_p {scores} alibi_slopes deterministic return_attn_probs"
    cache = "cache_seqlens cache_batch_idx cache_leftpad block_table"
    for function, names in {
        fa.flash_attn_func: f"q k v {training}",
        fa.flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {training} block_table",
        fa.flash_attn_with_kvcache: f"q k_cache v_cache k v rotary_cos rotary_sin {cache} {scores} rotary_interleaved "
        "alibi_slopes num_splits return_softmax_lse",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("queries", "kind", "deterministic"), [(5, torch.float32, False), (13, torch.bfloat16, True)])
def test_a_batch(device, options, queries, kind, deterministic):
    inputs = tensors((2, queries, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), device=device, dtype=kind, grad=True)
    extras = {"deterministic": deterministic, "return_attn_probs": True}
    *found, weights = fa.flash_attn_func(*inputs, **for_items(options, slice(2)), **extras)
    wide = widened(*inputs)
    expected = zip(*(alone(*(x[item] for x in wide), **for_items(options, item)) for item in range(2)), strict=True)
    assert_agree(found, [torch.stack(parts) for parts in expected], inputs, wide)
    assert weights.numel() == 0


def each_alone(q, k, v, options):
    spans = zip(itertools.pairwise(Q_STARTS), itertools.pairwise(KV_STARTS), strict=True)
    results = [alone(q[a:b], k[c:d], v[c:d], **for_items(options, n)) for n, ((a, b), (c, d)) in enumerate(spans)]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_varlen(device, options, deterministic):
    inputs = tensors((20, 4, 16), (27, 2, 16), (27, 2, 16), device=device, dtype=torch.float16, grad=True)
    starts = integers(Q_STARTS, device), integers(KV_STARTS, device)
    extras = {"deterministic": deterministic, "return_attn_probs": True}
    found = fa.flash_attn_varlen_func(*inputs, *starts, 14, 9, **options, **extras)
    wide = widened(*inputs)
    assert_agree(found, each_alone(*wide, options), inputs, wide)


@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[5], OPTIONS[7]])
def test_varlen_on_pages(device, options):
    q, k, v = tensors((20, 4, 16), (27, 2, 16), (27, 2, 16), device=device)
    table = integers([[7, 0, 3], [5, -1, -1], [1, 8, -1], [2, 9, 4]], device)
    pools = q.new_full((2, 10, PAGE, 2, 16), math.nan)
    for pages, (start, end) in zip(table, itertools.pairwise(KV_STARTS), strict=True):
        for j in range(end - start):
            pools[:, pages[j // PAGE], j % PAGE] = torch.stack([k[start + j], v[start + j]])
    starts = integers(Q_STARTS, device), integers(KV_STARTS, device)
    found = fa.flash_attn_varlen_func(q, *pools, *starts, 14, 9, **options, return_attn_probs=True, block_table=table)
    assert_agree(found, each_alone(*widened(q, k, v), options))


def test_slopes_for_each_sequence_leave_out_the_tokens_of_none():
    (q, k, v), slopes = tensors(*[(9, 4, 16)] * 3), SLOPES[0].repeat(2, 1)

    def attend(starts, slopes):
        starts = integers(starts)
        return fa.flash_attn_varlen_func(q, k, v, starts, starts, 4, 4, alibi_slopes=slopes, return_attn_probs=True)

    torch.testing.assert_close(attend([1, 5, 7], slopes), attend([1, 5, 7], slopes[0]))
    with pytest.raises(ValueError, match="cu_seqlens_q falls"):
        attend([0, 5, 3], slopes)


def test_items_with_slopes_of_their_own_drop_other_weights_in_one_call(native_calls):
    q = randn(1, 64, 4, 16).expand(2, -1, -1, -1)
    assert not torch.equal(*fa.flash_attn_func(q, q, q, 0.5, alibi_slopes=SLOPES[0].repeat(2, 1)))
    assert len(native_calls()) == 1


def test_the_packed_forms_are_the_plain_ones(device):
    qkv, starts, options = randn(2, 10, 3, 2, 16, device=device), integers([0, 3, 10], device), (0.0, 0.3, True)
    expected = fa.flash_attn_func(*qkv.unbind(2), *options)
    assert torch.equal(fa.flash_attn_qkvpacked_func(qkv, *options), expected)
    assert torch.equal(fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), expected)
    bounds = (starts, starts, 7, 7)
    expected = fa.flash_attn_varlen_func(*qkv[0].unbind(1), *bounds, *options)
    assert torch.equal(fa.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 7, *options), expected)
    assert torch.equal(fa.flash_attn_varlen_kvpacked_func(qkv[0, :, 0], qkv[0, :, 1:], *bounds, *options), expected)


def test_dropout_follows_pytorchs_seed(device):
    q, ones = randn(1, 256, 2, 16, device=device), torch.ones(1, 256, 2, 16, device=device)
    outs = [(torch.manual_seed(seed), fa.flash_attn_func(q * 0, q, ones, 0.5))[1] for seed in (1, 1, 2)]
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])
    assert abs(outs[0].mean() - 1) < 0.02


def test_a_deterministic_backward_gives_the_same_bits(device):
    inputs = tensors(*[(1, 2, 700, 64)] * 3, device=device, dtype=torch.bfloat16, grad=True)
    runs = []
    for _ in range(2):
        out, lse = FixedOrder.apply(*inputs, {"causal": True})
        runs.append(torch.autograd.grad(out.sum() + lse.sum(), inputs))
    assert all(map(torch.equal, *runs))
    wide = widened(*inputs)
    out, lse = alone(*(x[0].transpose(0, 1) for x in wide), causal=True)
    for pair in zip(runs[0], torch.autograd.grad(out.sum() + lse.sum(), wide), strict=True):
        assert_within(*pair, GRADIENT_BOUND[torch.bfloat16])


def turned(x, angles, is_interleaved):
    """Rotates (tokens, heads, channels) as complex numbers."""
    x, count = x.clone(), angles.size(1)
    real = torch.arange(count) * (2 if is_interleaved else 1)
    imaginary = real + (1 if is_interleaved else count)
    numbers = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles[:, None])
    x[..., real], x[..., imaginary] = numbers.real, numbers.imag
    return x


def cache_of(layout, device="cpu", dtype=torch.float32):
    """Gives both caches with NaN in all unused rows, the arguments that place them, and each item's rows in them."""
    places, rows = {}, torch.arange(5 * CAPACITY).view(5, CAPACITY)[:3]
    if layout == "indexed":
        places["cache_batch_idx"] = integers([4, 0, 2], device)
        rows = torch.arange(5 * CAPACITY).view(5, CAPACITY)[[4, 0, 2]]
    if layout == "paged":
        table = torch.tensor([[9, -1, -1, -1], [3, 17, 0, -1], [12, 5, 1, 8]])
        places["block_table"] = table.to(device, torch.int32)
        rows = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    flat = torch.full((2, 5 * CAPACITY, 2, 16), math.nan, device=device, dtype=dtype)
    for item, length in enumerate(LENGTHS):
        flat[:, rows[item, :length]] = randn(2, length, 2, 16, seed=item + 5).to(flat)
    return flat.unflatten(1, (-1, PAGE if layout == "paged" else CAPACITY)), places, rows


@pytest.mark.parametrize("layout", ["rows", "indexed", "paged"])
@pytest.mark.parametrize(
    ("options", "new", "rotation", "leftpad", "kind"),
    [
        (OPTIONS[0], 0, None, None, torch.float32),
        (OPTIONS[0], 3, (8, True), None, torch.float32),
        (OPTIONS[1], 3, (4, False), [0, 2, 9], torch.float32),
        (OPTIONS[2], 1, None, None, torch.bfloat16),
        (OPTIONS[3], 3, (8, False), None, torch.float16),
        (OPTIONS[5], 1, None, None, torch.bfloat16),
        (OPTIONS[7], 3, None, [0, 2, 9], torch.float32),
    ],
)
def test_a_cache(device, layout, options, new, rotation, leftpad, kind):
    (caches, places, rows), options = cache_of(layout, device, kind), for_items(options, slice(3))
    q, k, v = tensors((3, 3, 4, 16), (3, new, 2, 16), (3, new, 2, 16), device=device, dtype=kind)
    wide_caches = caches.cpu().double().flatten(1, 2)
    if rotation:
        angles = randn(CAPACITY, rotation[0], dtype=torch.float64)
        places.update(rotary_cos=angles.cos().float().to(device), rotary_sin=angles.sin().float().to(device))
        places.update(rotary_interleaved=rotation[1])
    places.update(cache_seqlens=integers(LENGTHS, device), cache_leftpad=leftpad and integers(leftpad, device))
    found = fa.flash_attn_with_kvcache(q, *caches, *(k, v)[: 2 * new], **places, **options, return_softmax_lse=True)

    expected = []
    for item, (queries, keys, values) in enumerate(zip(*widened(q, k, v), strict=True)):
        start = LENGTHS[item]
        if rotation:
            queries = turned(queries, angles[start : start + (3 if options else 1)], rotation[1])
            keys = turned(keys, angles[start : start + new], rotation[1])
        wide_caches[:, rows[item, start : start + new]] = torch.stack([keys, values])
        seen = rows[item, leftpad[item] if leftpad else 0 : start + new]
        expected.append(alone(queries, *wide_caches[:, seen], **for_items(options, item)))
    assert_agree(found, [torch.stack(parts) for parts in zip(*expected, strict=True)])
    assert torch.equal(caches.flatten(1, 2).isnan().cpu(), wide_caches.isnan())
    assert_within(caches.flatten(1, 2).nan_to_num(), wide_caches.nan_to_num(), RESULT_BOUND[kind])


@pytest.mark.parametrize("length", [None, 6])
def test_one_length_for_all(device, length):
    q, k, v = tensors((2, 2, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16), device=device)
    found = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True, num_splits=1)
    expected = fa.flash_attn_func(*widened(q, k[:, :length], v[:, :length]), causal=True)
    assert_within(found, expected, RESULT_BOUND[q.dtype])


@pytest.mark.parametrize("layout", ["rows", "paged"])
@pytest.mark.parametrize("leftpad", [None, [0, 2, 9]])
def test_a_step_with_slopes_for_each_item_is_one_call(device, native_calls, layout, leftpad):
    (caches, places, rows), q = cache_of(layout, device), randn(3, 1, 4, 16, device=device)
    places.update(cache_seqlens=integers(LENGTHS, device), cache_leftpad=leftpad and integers(leftpad, device))
    found = fa.flash_attn_with_kvcache(q, *caches, **places, alibi_slopes=SLOPES[:3], return_softmax_lse=True)
    assert len(native_calls()) == 1
    wide_q, wide_caches = widened(q, caches.flatten(1, 2))
    seen = [rows[item, leftpad[item] if leftpad else 0 : length] for item, length in enumerate(LENGTHS)]
    expected = [alone(wide_q[item], *wide_caches[:, seen[item]], alibi_slopes=SLOPES[item]) for item in range(3)]
    assert_agree(found, [torch.stack(parts) for parts in zip(*expected, strict=True)])


def step_on_pages(device="cpu"):
    (k_cache, v_cache), places, _ = cache_of("paged", device)
    q, k, v = tensors((3, 1, 4, 16), (3, 1, 2, 16), (3, 1, 2, 16), device=device)
    cos, sin = tensors((CAPACITY, 8), (CAPACITY, 8), device=device)
    given = q, k_cache, v_cache, k, v, cos, sin, integers(LENGTHS, device)
    return dict(zip(inspect.signature(fa.flash_attn_with_kvcache).parameters, given, strict=False)) | places


def same(first, second):
    return torch.equal(first.nan_to_num(99), second.nan_to_num(99))


def test_a_step_compiles_whole():
    eager, compiled = (step_on_pages() | {"alibi_slopes": SLOPES[0]} for _ in range(2))
    found = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")(**compiled)
    assert torch.equal(found, fa.flash_attn_with_kvcache(**eager))
    assert same(eager["k_cache"], compiled["k_cache"])


@pytest.mark.parametrize("lengths", [[1, 8, 15], [4, 8, 15], [1, -1, 15], [4, 12, 16]])
def test_a_captured_step_takes_other_lengths_and_spares_the_neighbours_of_a_bad_one(cuda, lengths):
    step, graph = step_on_pages("cuda"), torch.cuda.CUDAGraph()
    fa.flash_attn_with_kvcache(**step)
    with torch.cuda.graph(graph):
        out = fa.flash_attn_with_kvcache(**step)
    caches = {name: step[name].copy_(randn(*step[name].shape)).cpu() for name in ("k_cache", "v_cache")}
    step["cache_seqlens"].copy_(integers(lengths))
    graph.replay()
    for item, (length, room) in enumerate(zip(lengths, [4, 12, 16], strict=True)):
        if 0 <= length < room:
            own = {name: (x[item : item + 1] if len(x) == 3 else x).cpu() for name, x in step.items()}
            assert_within(out[item : item + 1], fa.flash_attn_with_kvcache(**own | caches), RESULT_BOUND[out.dtype])
        else:
            assert out[item].isnan().all()
    for name, cache in caches.items():
        assert_within(step[name], cache, RESULT_BOUND[out.dtype])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alibi_slopes", torch.ones(2, 4)),
        ("alibi_slopes", integers([1] * 4)),
        ("num_splits", 4),
        ("window_size", (-2, 0)),
        ("q", torch.zeros(3, 1, 4, 16, requires_grad=True)),
        ("k", None),
        ("k", torch.zeros(3, 1, 1, 16)),
        ("v", None),
        ("v", torch.zeros(3, 2, 2, 16)),
        ("v", torch.zeros(3, 1, 2, 16).half()),
        ("v_cache", torch.zeros(19, PAGE, 2, 16)),
        ("rotary_cos", None),
        ("rotary_sin", torch.zeros(CAPACITY, 4)),
        ("cache_seqlens", None),
        ("cache_seqlens", integers([1, 2])),
        ("cache_seqlens", torch.ones(3)),
        ("cache_seqlens", integers([0, 7, CAPACITY])),
        ("cache_seqlens", integers([PAGE, 7, 13])),
        ("cache_batch_idx", integers([0, 1, 2])),
        ("cache_leftpad", integers([0])),
        ("block_table", integers([[0, 1, 2, 3]])),
        ("block_table", integers([[0, 1, 2, 20]] * 3)),
        ("softcap", math.nan),
    ],
)
def test_a_step_names_what_it_refuses_and_writes_nothing(name, value):
    step, untouched = step_on_pages(), step_on_pages()
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        fa.flash_attn_with_kvcache(**step | {name: value})
    assert all(same(step[cache], untouched[cache]) for cache in ("k_cache", "v_cache"))


@pytest.mark.parametrize(
    "changes",
    [
        {"alibi_slopes": torch.ones(3)},
        {"return_attn_probs": True, "dropout_p": 0.1},
        {"dropout_p": 1.0},
        {"window_size": (1,)},
        {"qkv": torch.zeros(1, 4, 2, 2, 8)},
    ],
)
def test_the_others_name_what_they_refuse(changes):
    with pytest.raises(ValueError, match=f"^flash_attn_.*: {next(iter(changes))} "):
        fa.flash_attn_qkvpacked_func(**{"qkv": torch.zeros(1, 4, 3, 2, 8)} | changes)
