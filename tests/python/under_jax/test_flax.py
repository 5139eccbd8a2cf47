"""seqkern.jax.dot_product_attention, against the functions that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkern as sk
from seqkern.jax import dot_product_attention
from support.accuracy import F32, GRADIENT_TOLERANCE, assert_close, normal

rng = np.random.default_rng(0)
X = normal(rng, (2, 3, 6, 16), F32)


def assert_same_step(ours, theirs, *inputs):
    def step(function):
        return jax.jit(jax.value_and_grad(lambda values: jnp.sin(function(*values)).sum()))(inputs)

    # As one vector, since the gradient of a key's bias is only noise.
    found, expected = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(step(f))]) for f in (ours, theirs))
    assert_close("the loss and its gradients", found, expected, GRADIENT_TOLERANCE[F32])


def test_it_agrees_with_jax():
    inputs = [normal(rng, shape, F32) for shape in ((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8), (4, 5, 7))]
    options = {"mask": np.arange(14).reshape(2, 1, 1, 7) != 9, "is_causal": True, "scale": 0.5}
    assert_same_step(
        lambda *x: dot_product_attention(*x, **options), lambda *x: jax.nn.dot_product_attention(*x, **options), *inputs
    )


def test_it_takes_a_block_mask_without_a_bias():
    visible = np.arange(12).reshape(2, 1, 3, 2) % 5 > 0
    blocks, x = sk.BlockMask(visible, (1, 2)), X[:, :, :2]
    by_element = visible.repeat(2, -1)[..., :3]
    assert_same_step(
        lambda x: dot_product_attention(x, x, x, mask=blocks),
        lambda x: dot_product_attention(x, x, x, mask=by_element),
        x,
    )
    jitted = jax.jit(lambda x, mask: dot_product_attention(x, x, x, mask=mask))
    np.testing.assert_array_equal(jitted(x, blocks), jitted(x, by_element))
    with pytest.raises(ValueError, match="bias is given with a BlockMask"):
        dot_product_attention(x, x, x, np.zeros((3, 3), F32), blocks)


def test_nothing_is_transposed_in_memory():
    step = jax.jit(lambda x: jax.vjp(dot_product_attention, x, x, x)[1](x))
    program = step.lower(X.astype(jnp.bfloat16)).compile().as_text()
    assert program.count("custom-call(") == 2
    assert " transpose(" not in program
    assert " copy(" not in program


def test_dropout_follows_the_key():
    key, heads_first = jax.random.key(3), jnp.asarray(X).swapaxes(1, 2)
    expected = sk.attention(heads_first, heads_first, heads_first, dropout=sk.Dropout(0.5, key)).swapaxes(1, 2)
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key_data(key)}
    assert_close("out", np.asarray(dot_product_attention(X, X, X, broadcast_dropout=False, **options)), expected, 1e-5)
    with pytest.raises(ValueError, match="broadcast_dropout is True"):
        dot_product_attention(X, X, X, **options)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "local_window_size is unknown", {"local_window_size": 2}),
        (ValueError, "sow_weights", {"module": object()}),
        (ValueError, "key has shape", {"key": X[0]}),
    ],
)
def test_errors(error, message, arguments):
    with pytest.raises(error, match=message):
        dot_product_attention(**{"query": X, "key": X, "value": X, **arguments})


def test_a_linen_layer():
    linen = pytest.importorskip("flax.linen")
    mask = linen.make_causal_mask(X[..., 0])
    ours, theirs = (
        linen.MultiHeadAttention(2, attention_fn=function)
        for function in (dot_product_attention, linen.dot_product_attention)
    )
    parameters = jax.jit(ours.init)(jax.random.key(0), X)
    assert_same_step(lambda p: ours.apply(p, X, mask=mask), lambda p: theirs.apply(p, X, mask=mask), parameters)


def test_an_nnx_layer():
    nnx = pytest.importorskip("flax.nnx")
    ours, theirs = (
        nnx.MultiHeadAttention(2, 16, decode=False, attention_fn=function, rngs=nnx.Rngs(0))
        for function in (dot_product_attention, nnx.dot_product_attention)
    )
    assert_same_step(ours, theirs, X[0])
