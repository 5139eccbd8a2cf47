"""What a JAX program can rely on, whatever the operator."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F32, assert_close, normal

X = normal(np.random.default_rng(0), (2, 2, 12, 8), F32)


def attend(x, **options):
    return sk.attention(x, x, x, **options)


def loss(x, **options):
    return (attend(x, **options) ** 2).sum()


def dloss(x, **options):
    out, lse = attend(x, return_lse=True, **options)
    return sum(sk.attention_backward(2 * out, x, x, x, out, lse, **options)[:3])


def assert_near(found, expected):
    assert_close("the result", np.asarray(found), expected, 1e-5)


def test_grad_needs_no_jit():
    assert_near(jax.grad(loss)(jnp.asarray(X), causal=True), dloss(X, causal=True))


def test_a_tracer_may_come_after_other_arrays_or_not_at_all():
    constant = jnp.asarray(X)
    late, absent = jax.jit(lambda n: (attend(X, kv_lengths=n), attend(constant)))(np.array([3, 12]))
    assert_near(late, attend(X, kv_lengths=[3, 12]))
    assert_near(absent, attend(X))


def test_an_option_that_the_jax_layer_never_names():
    starts = np.array([[0, 5, 12], [0, 1, 9]])
    found = jax.jit(jax.vmap(lambda own: jax.grad(loss)(X[:1], q_starts=own)))(starts)
    assert_near(found, np.stack([dloss(X[:1], q_starts=own) for own in starts]))


def test_pages_have_a_forward_alone():
    options = {"pages": np.array([[1, 0], [0, -1]], np.int32), "kv_lengths": np.array([20, 12], np.int32)}
    assert_near(jax.jit(attend)(X, **options), attend(X, **options))
    with pytest.raises(ValueError, match="pages is given"):
        jax.grad(loss)(jnp.asarray(X), **options)


def test_scan_and_checkpoint():
    dropout = sk.Dropout(0.2, 7)
    layer = jax.checkpoint(lambda x, _: (attend(x, dropout=dropout), None))
    found = jax.jit(jax.grad(lambda x: (jax.lax.scan(layer, x, length=2)[0] ** 2).sum()))(X)
    out, lse = attend(X, dropout=dropout, return_lse=True)
    assert_near(found, sum(sk.attention_backward(dloss(out, dropout=dropout), X, X, X, out, lse, dropout=dropout)[:3]))


def test_a_random_key_is_a_seed_with_and_without_jit():
    def dropped(key):
        return attend(jnp.asarray(X), dropout=sk.Dropout(0.5, key))

    keys = jax.random.split(jax.random.key(0))
    first, second = jax.jit(jax.vmap(dropped))(keys)
    assert_near(dropped(keys[0]), first)
    assert not np.allclose(first, second)


def test_vmap_makes_one_call(monkeypatch, capfd):
    monkeypatch.setenv("SEQKERN_VERBOSE", "1")
    step = jax.grad(lambda x: sk.softmax(attend(x[None], causal=True), 1)[0, 0].sum())
    jax.jit(jax.vmap(step))(X).block_until_ready()
    assert len(re.findall("^seqkern: ", capfd.readouterr().err, re.MULTILINE)) == 4


def test_subnormal_numbers_are_not_flushed():
    x, y = np.full((64, 64), 1e-40, F32), np.eye(64, dtype=F32) * 1e30
    assert_near(jax.jit(sk.matmul)(x, y), np.full((64, 64), float(x[0, 0]) * 1e30))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "attention: k has", lambda x: sk.attention(x, x[..., :4], x)),
        (ValueError, "attention: out is given", lambda x: attend(x, out=x)),
        (TypeError, "attention: softcap is of type TracedArray", lambda x: attend(x, softcap=x.sum())),
        (TypeError, "attention: q has type complex64", lambda x: attend(x * 1j)),
        (TypeError, "attention: dropout's seed has type", lambda x: attend(x, dropout=sk.Dropout(0.1, x.sum()))),
        (ValueError, "softmax: axis", lambda x: sk.softmax(x, 4)),
        (ValueError, "mask is given", lambda x: sk.softmax(x, dropout=sk.Dropout(0.1, 1, mask=X.astype("u1")))),
        (ValueError, "ctc_loss: blank", lambda x: sk.ctc_loss(x[0], [[1]] * 12, blank=8)),
        (TypeError, "matmul: x_zero_point is traced", lambda x: sk.matmul(x, x, x_zero_point=x.argmax())),
        (TypeError, "ctc_beam_search: logits is traced", lambda x: sk.ctc_beam_search(x[0])),
        (ValueError, "softmax: post_ops", jax.grad(lambda x: sk.softmax(x, post_ops=[sk.Eltwise("exp")]).sum())),
        (ValueError, "pages", jax.grad(lambda x: loss(x, pages=[[1], [0]], kv_lengths=[12, 12]))),
        (NotImplementedError, "gradient of dropout", jax.grad(lambda x: loss(x, dropout=sk.Dropout(x.sum(), 1)))),
        (NotImplementedError, "first derivatives only", jax.grad(lambda x: jax.grad(loss)(x).sum())),
    ],
)
def test_errors_come_while_tracing(error, message, call):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, X)


def test_a_bad_value_on_the_host_fails_the_run():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="attention: kv_lengths"):
        jax.jit(lambda x: attend(x, kv_lengths=[3, 13]))(X).block_until_ready()


SHARDED = """
import sys
import seqkern as sk
assert not {"jax", "torch"} & sys.modules.keys()
import jax, numpy as np
from jax import P
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
q, k = np.random.default_rng(0).standard_normal((2, 2, 1, 5, 8), np.float32)
attend = lambda q, k: sk.attention(q, k, k)
mesh = jax.sharding.Mesh(jax.devices(), "items")
sharded = jax.shard_map(attend, mesh=mesh, in_specs=(P("items"), P()), out_specs=P("items"))
found = jax.jit(jax.grad(lambda k: sharded(q, k).sum()))(k[:1])
gradients = sk.attention_backward(np.ones_like(q), q, k[:1], k[:1], *sk.attention(q, k[:1], k[:1], return_lse=True))
np.testing.assert_allclose(found, gradients.k + gradients.v, atol=1e-5)
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("device", ["cpu"])
def test_shard_map_sums_the_gradient_of_shared_keys():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)
