import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from fljax.errors import InputError
from fljax.models import MODELS, as_model, build_network, model
from tests.models.support import noise

IMAGES = noise(6, 2, 2, 1) + 1


class NnxNet(nnx.Module):
    """A small network."""

    version = "v2"

    def __init__(self, num_classes, rngs, width: int = 8, activation=jax.nn.relu):
        self.hidden = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.out = nnx.Linear(width, num_classes, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))
        self.activation = activation

    def __call__(self, x, mask=None):
        self.calls[...] += 1
        x = self.norm(self.hidden(x.reshape(len(x), -1)), mask=None if mask is None else mask[:, None])
        return self.out(self.dropout(self.activation(x)))


class LinenNet(linen.Module):
    num_classes: int
    width: int = 8
    activation: Callable = jax.nn.relu

    @linen.compact
    def __call__(self, x, train, mask=None):
        self.variable("counters", "calls", jnp.zeros, (), jnp.int32).value += 1
        norm = linen.BatchNorm(use_running_average=not train, momentum=0.5)
        x = norm(linen.Dense(self.width)(x.reshape(len(x), -1)), mask=None if mask is None else mask[:, None])
        return linen.Dense(self.num_classes)(linen.Dropout(0.5, deterministic=not train)(self.activation(x)))


def build(source, precision="float32", **options):
    return build_network(as_model(source), options, input_shape=(2, 2, 1), num_classes=3, precision=precision)


@pytest.fixture(scope="module", params=[NnxNet, LinenNet])
def built(request):
    return build(request.param)


@pytest.fixture(scope="module")
def apply(built):
    jitted, state = jax.jit(built.apply, static_argnames="train"), built.init(0)

    def call(images=IMAGES, *, train, real=6, seed=0):
        return jax.device_get(jitted(*state, images, train=train, mask=np.arange(6) < real, key=jax.random.key(seed)))

    return call


def test_only_running_statistics_are_buffers(built):
    chex.assert_trees_all_equal_shapes_and_dtypes(built.init(0), built.shapes)
    assert jax.tree.leaves(built.variances) == [False, True]
    assert [leaf.tolist() for leaf in jax.tree.leaves(built.init(0)[1])] == [[0] * 8, [1] * 8]


def test_the_seed_decides_the_weights(built):
    chex.assert_trees_all_equal(built.init(1), built.init(1))
    assert not np.array_equal(*(jax.tree.leaves(built.init(seed)[0])[-1] for seed in (1, 2)))


def test_training_moves_the_statistics_and_inference_does_not(built, apply):
    initial = built.init(0)[1]
    chex.assert_trees_all_equal(apply(train=False)[1], initial)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, apply(train=True)[1], initial)))


def test_dropout_follows_the_key_in_training_only(apply):
    assert np.array_equal(apply(train=True)[0], apply(train=True)[0])
    assert not np.array_equal(apply(train=True)[0], apply(train=True, seed=1)[0])
    assert np.array_equal(apply(train=False)[0], apply(train=False, seed=1)[0])


def test_a_module_that_asks_for_the_mask_gets_it(apply):
    logits, buffers = apply(train=True, real=4)
    other_logits, other_buffers = apply(np.concatenate([IMAGES[:4], 9 * IMAGES[4:]]), train=True, real=4)
    chex.assert_trees_all_equal((logits[:4], buffers), (other_logits[:4], other_buffers))


@pytest.mark.parametrize("cls", [NnxNet, LinenNet])
def test_lanes_train_in_bfloat16_with_float32_state(cls):
    built = build(cls, "bfloat16")
    params, buffers = built.init(0)
    # Too fine for bfloat16, which would round the half of it that the new statistics keep to 512.
    buffers = jax.tree.map(lambda leaf: np.full(leaf.shape, 1025, np.float32), buffers)

    def loss(params, key):
        logits, new = built.apply(params, buffers, 0 * IMAGES, train=True, key=key)
        return logits.sum(), new

    step = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))
    traced = step.trace(params, jax.random.split(jax.random.key(0)))
    products = [line for line in traced.lower().as_text().splitlines() if "dot_general" in line]
    assert products and all(line.endswith("bf16>") for line in products)
    gradients, new = step(params, jax.random.split(jax.random.key(0)))
    chex.assert_type(jax.tree.leaves((gradients, new)), jnp.float32)
    np.testing.assert_array_equal(jax.tree.leaves(new), 512.5)


@pytest.mark.parametrize("cls", [NnxNet, LinenNet])
def test_a_constructor_s_plain_defaults_are_options(cls):
    assert list(as_model(cls).options) == ["width"]
    assert jax.tree.leaves(build(cls, width=5).shapes[1])[0].shape == (5,)
    with pytest.raises(InputError, match="width: should be a valid integer"):
        build(cls, width="wide")


def test_the_decorator_registers_and_as_model_does_not(monkeypatch):
    monkeypatch.setattr(MODELS, "_user", {})
    registered = model(name="my_net")(NnxNet)
    assert MODELS.find("my-net") is as_model(registered) is registered
    assert (registered.version, registered.summary) == ("v2", "A small network.")
    as_model(LinenNet)
    with pytest.raises(InputError, match="unknown model"):
        MODELS.find("LinenNet")


def test_a_live_nnx_module_keeps_its_weights_and_is_never_changed():
    module = NnxNet(3, nnx.Rngs(5))
    live, kernel = as_model(module), np.array(module.out.kernel[...])
    built = build(live)
    jax.jit(functools.partial(built.apply, train=True))(*built.init(0), IMAGES, key=jax.random.key(0))
    assert (live.name, live.version) == ("NnxNet", "v2")
    assert module.dropout.rngs.count[...] == 0

    module.out.kernel[...] += 1
    for seed in (0, 1):
        np.testing.assert_array_equal(built.init(seed)[0]["out"]["kernel"], kernel)


def test_a_live_linen_module_starts_from_the_seed():
    live = as_model(LinenNet(3))
    chex.assert_trees_all_equal(build(live).init(4), build(LinenNet).init(4))


class NnxTold(nnx.Module):
    def __init__(self, rngs):
        self.weight = nnx.Param(jnp.ones(3))
        self.offset = jnp.full(3, 0.5)
        self.dropout = nnx.Dropout(1e-9)

    def __call__(self, x, *, training, deterministic, rngs):
        ones = self.dropout(jnp.ones((len(x), 1)), rngs=rngs)
        return ones * self.weight * (10 * training + deterministic) + self.offset


class LinenTold(linen.Module):
    deterministic: bool = False

    @linen.compact
    def __call__(self, x, training=False):
        weight = self.param("weight", linen.initializers.ones, (3,))
        return jnp.ones((len(x), 1)) * weight * (10 * training + self.deterministic) + 0.5


@pytest.mark.parametrize("cls", [NnxTold, LinenTold])
@pytest.mark.parametrize(("train", "expected"), [(True, 10.5), (False, 1.5)])
def test_a_module_is_told_the_mode_under_its_own_names(cls, train, expected):
    built = build(cls)
    logits, buffers = jax.jit(functools.partial(built.apply, train=train))(
        *built.init(0), IMAGES, key=jax.random.key(0)
    )
    np.testing.assert_allclose(logits, expected)
    assert buffers == {}


def test_building_computes_no_weights():
    abstract = []

    def net(rngs):
        dense = nnx.Linear(4, 3, rngs=rngs)
        abstract.append(isinstance(dense.kernel.get_value(), jax.core.Tracer))
        return nnx.Sequential(flat, dense, nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    build(net)
    assert abstract == [True]


def flat(x):
    return x.reshape(len(x), -1)


def test_an_nnx_sequential_works():
    module = nnx.Sequential(flat, nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))
    built = build(module)
    apply = functools.partial(jax.jit(built.apply, static_argnames="train"), *built.init(0), IMAGES)
    whole = flat(IMAGES) @ np.asarray(module.layers[1].kernel[...])
    np.testing.assert_allclose(apply(train=False)[0], whole, atol=1e-5)
    assert set(np.round(np.asarray(apply(train=True, key=jax.random.key(0))[0]) / whole, 2).flat) == {0, 2}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (7, "must be a Flax or PyTorch module.*not int"),
        (lambda: "text", "must return a Flax or PyTorch module"),
        (lambda classes: None, "does not supply 'classes'. Did you mean 'num_classes'"),
        (LinenNet(5), r"model 'LinenNet'.*\(batch, num_classes\) = \(3, 3\), but returns shape \(3, 5\)"),
        (linen.Sequential([flat, linen.Dense(3), lambda x: (x, x)]), "returns a tuple"),
        (linen.Sequential([flat]), "no trainable weights"),
        (lambda rngs: nnx.Linear(784, 3, rngs=rngs), "fails on 2×2×1 images"),
    ],
)
def test_unusable_models_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        build(source)
