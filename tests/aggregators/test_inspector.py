"""Finding the output layer of built-in models and of users'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose

from fljax.aggregators import Inspector
from fljax.errors import InputError
from fljax.models import MODELS, build_network
from tests.aggregators.support import rows

INPUTS, LABELS = rows(5, 4), np.arange(5) % 3
PARAMS = {"a": rows(4, 6, seed=1), "b": rows(6, 3, seed=2), "c": rows(1, 3, seed=3)[0]}


def hidden(p, x):
    return jnp.tanh(x @ p["a"])


def dense(p, x):
    return hidden(p, x) @ p["b"] + p["c"]


def unused_head(p, x):
    return dense(p, x), hidden(p, x) @ p["a"].T


MODELS_BY_HAND = {
    "plain": dense,
    "jitted": jax.jit(dense),
    "checkpointed": jax.checkpoint(dense),
    "transposed": lambda p, x: (p["b"].T @ hidden(p, x).T).T + p["c"],
    "einsum": lambda p, x: jnp.einsum("ijc,mij->mc", p["b"].reshape(2, 3, 3), hidden(p, x).reshape(-1, 2, 3)) + p["c"],
    "after a loop": lambda p, x: jax.lax.map(lambda row: hidden(p, row), x) @ p["b"] + p["c"],
    "in chunks": lambda p, x: dense(p, x) if len(x) == 1 else jax.lax.map(lambda row: dense(p, row), x),
    "unused head": lambda p, x: jax.jit(unused_head)(p, x)[0],
    "flax": lambda p, x: linen.Dense(3).apply({"params": {"kernel": p["b"], "bias": p["c"]}}, hidden(p, x)),
}


@pytest.mark.parametrize("apply", MODELS_BY_HAND.values(), ids=MODELS_BY_HAND)
def test_the_parts_are_those_of_the_updated_model(apply):
    @jax.jit
    def parts(params, update):
        inspector = Inspector.of(apply, params, INPUTS, LABELS)
        return inspector.features(update, INPUTS), *inspector.output_layer(update)

    doubled = jax.tree.map(lambda leaf: 2 * leaf, PARAMS)
    for got, want in zip(parts(PARAMS, PARAMS), (hidden(doubled, INPUTS), doubled["b"], doubled["c"]), strict=True):
        assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("folded", [False, True])
def test_a_tied_embedding_has_no_bias_and_the_features_of_the_place_that_is_read(folded):
    def apply(table, tokens):
        states = jnp.cumsum(table[tokens], axis=1)
        logits = (states.reshape(-1, 3) @ table.T).reshape(*tokens.shape, -1) if folded else states @ table.T
        return logits[jnp.arange(len(tokens)), tokens[:, 0] % 3]

    table, tokens = rows(7, 3), np.arange(8).reshape(2, 4) % 7
    inspector = Inspector.of(apply, table, tokens, tokens[:, 0])
    kernel, bias = inspector.output_layer(0 * table)
    assert (kernel.tolist(), bias.tolist()) == (table.T.tolist(), [0] * 7)
    assert_allclose(inspector.features(0 * table, tokens), np.cumsum(table[tokens], axis=1)[[0, 1], [0, 1]], atol=1e-6)


def convolution_last(p, x):
    wide = hidden(p, x) @ p["b"]
    return jax.lax.conv(wide[:, :, None], p["b"][:3, :, None], (1,), "VALID")[..., 0]


@pytest.mark.parametrize(
    "apply",
    [
        lambda p, x: x[:, :3] * p["c"],
        lambda p, x: hidden(p, x)[:, :3],
        lambda p, x: jax.lax.map(lambda row: dense(p, row), x),
        convolution_last,
    ],
    ids=["no product", "sliced", "in a loop", "convolution"],
)
def test_a_model_without_an_output_layer_is_refused(apply):
    with pytest.raises(InputError, match="does not end in a dense layer"):
        Inspector.of(apply, PARAMS, INPUTS, LABELS).features(PARAMS, INPUTS)


def image_inspector(name, params_of):
    network = build_network(MODELS.find(name), {}, input_shape=(32, 32, 3), num_classes=7)
    params, buffers = params_of(network)
    images = rows(2, 32 * 32 * 3).reshape(2, 32, 32, 3)
    return Inspector.of(lambda p, x: network.apply(p, buffers, x, train=False)[0], params, images, LABELS[:2]), params


def test_the_parts_of_a_built_in_model_give_its_logits():
    inspector, params = image_inspector("lenet", lambda network: network.init(0))

    @jax.jit
    def both(update):
        kernel, bias = inspector.output_layer(update)
        return inspector.features(update, inspector.inputs) @ kernel + bias, inspector.infer(update, inspector.inputs)

    assert_allclose(*both(params), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [m.name for m in MODELS if "images" in (m.kinds or ()) and "source" not in m.options])
def test_every_built_in_image_model_has_an_output_layer(name):
    def parts():
        zeros = lambda network: jax.tree.map(lambda x: jnp.zeros(x.shape), network.shapes)  # noqa: E731
        inspector, params = image_inspector(name, zeros)
        return inspector.features(params, inspector.inputs), *inspector.output_layer(params)

    features, kernel, bias = jax.eval_shape(parts)
    assert (features.shape, kernel.shape[1:], bias.shape) == ((2, kernel.shape[0]), (7,), (7,))
