"""The ways to convolve on many lanes agree with one lane at a time, in values and gradients."""

import functools

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fljax.models import MODELS, as_model, build_network, layers
from fljax.models.tuned.strategies import ByLayer, convolving, strategy_for
from tests.models.support import stock_conv

EACH = pytest.mark.parametrize("strategy", ["grouped", "patches", "per_lane"])


def on_lanes(fn, strategy, *stacked):
    """The values and gradients of every lane, as the engine takes them."""

    def summed(*stacked):
        with convolving(strategy):
            y = jax.vmap(fn)(*stacked)
        return jnp.sum(jnp.sin(y)), y

    return jax.jit(jax.grad(summed, (0, 1), has_aux=True))(*stacked)


def one_by_one(fn, *stacked):
    each = jax.jit(jax.grad(lambda *own: (jnp.sum(jnp.sin(y := fn(*own))), y), (0, 1), has_aux=True))
    lanes = [each(*jax.tree.map(lambda leaf, i=i: leaf[i], stacked)) for i in range(3)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *lanes)


@EACH
@pytest.mark.parametrize(
    ("kernel", "stride", "padded"),
    [((3, 3, 4, 5), 1, True), ((3, 3, 4, 5), 1, False), ((1, 1, 4, 5), 2, True), ((5, 5, 1, 4), 2, True)],
)
def test_built_in_layers(strategy, kernel, stride, padded):
    x, kernels = (
        jax.random.normal(jax.random.key(i), (3, *shape)) / 2 for i, shape in enumerate([(2, 7, 6, 4), kernel])
    )
    got = on_lanes(functools.partial(layers.conv, stride=stride, padded=padded), strategy, x, kernels)
    want = one_by_one(functools.partial(stock_conv, stride=stride, padded=padded), x, kernels)
    chex.assert_trees_all_close(got, want, atol=1e-4)


def test_each_kind_of_layer_gets_its_own_strategy():
    shapes = {
        "thin": ((2, 4, 4, 3), (3, 3, 3, 16)),
        "depthwise": ((2, 4, 4, 128), (3, 3, 1, 128)),
        "small_map": ((2, 4, 4, 128), (3, 3, 128, 8)),
        "wide": ((2, 8, 8, 128), (3, 3, 128, 8)),
        "other": ((2, 8, 8, 16), (3, 3, 16, 8)),
    }
    assert shapes.keys() == ByLayer.model_fields.keys()
    for kind in shapes:
        with convolving(ByLayer(**{kind: "patches"})):
            assert [name for name, own in shapes.items() if strategy_for(*own) == "patches"] == [kind]
            program = jax.make_jaxpr(lambda *own: layers.conv(*own, 1))(*map(jnp.ones, shapes[kind]))
        assert "conv_general_dilated" not in str(program)


class Assorted(nnx.Module):
    """Convolutions that no built-in layer has."""

    def __init__(self, *, num_classes, rngs):
        self.even = nnx.Conv(1, 4, (4, 2), strides=(2, 1), rngs=rngs)
        self.dilated = nnx.Conv(4, 6, (2, 2), kernel_dilation=2, feature_group_count=2, padding="VALID", rngs=rngs)
        self.transposed = nnx.ConvTranspose(6, 2, (3, 3), strides=2, rngs=rngs)
        self.line = nnx.Conv(2, num_classes, 3, rngs=rngs)
        self.channels_first = nnx.Param(jnp.full((2, 1, 3, 3), 0.1) + jnp.eye(3))

    def __call__(self, x):
        x = jnp.tanh(self.transposed(self.dilated(self.even(x))))
        x = jax.lax.conv_general_dilated(
            x.transpose(0, 3, 1, 2), self.channels_first[...], (1, 1), "SAME", feature_group_count=2
        )
        return self.line(x.reshape(len(x), 2, -1).swapaxes(1, 2)).mean(axis=1)


@pytest.mark.slow
@EACH
@pytest.mark.parametrize("model", [as_model(Assorted), MODELS.find("cnn2")], ids=str)
def test_whole_networks(strategy, model):
    network = build_network(model, {}, input_shape=(8, 8, 1), num_classes=3)
    params = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(network.init(seed)[0] for seed in range(3)))
    images = jax.random.normal(jax.random.key(0), (3, 2, 8, 8, 1))

    def logits(params, images, train=True):
        return network.apply(params, {}, images, train=train)[0]

    want = one_by_one(functools.partial(logits, train=False), params, images)
    chex.assert_trees_all_close(on_lanes(logits, strategy, params, images), want, atol=1e-4)
    with convolving(strategy):
        program = str(jax.make_jaxpr(jax.vmap(lambda *own: logits(*own)))(params, images))
    assert ("conv_general_dilated" in program) == (strategy != "patches")
