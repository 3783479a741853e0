import csv
import math
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, PartitionSpec

from fljax.errors import InputError
from fljax.models import MODELS
from tests.models.support import DEEP, network, noise

COUNTS = list(csv.DictReader(Path(__file__).with_name("counts.csv").read_text().splitlines()[1:]))
GREY = (28, 28, 1)


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("row", COUNTS, ids=lambda row: f"{row['model']}-{row['side']}-{row['classes']}")
def test_counts_equal_the_published_networks(row):
    side, channels, classes, *expected = map(int, list(row.values())[1:])
    built = network(row["model"], (side, side, channels), classes)
    params, buffers = built.shapes
    assert [size(params), len(jax.tree.leaves(params)), size(buffers)] == expected
    assert flatten_dict(built.variances) == {path: path[-1] == "var" for path in flatten_dict(buffers)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lenet", 10 * 6 + 55 * 16 + 577 * 120 + 121 * 84 + 85 * 10),
        ("cnn4", 10 * 32 + 289 * 32 + 289 * 64 + 577 * 64 + 1025 * 128 + 129 * 10),
    ],
)
def test_counts_of_the_other_small_networks(name, expected):
    assert size(network(name, GREY).shapes[0]) == expected


def test_group_norm_keeps_the_weights_and_has_no_statistics():
    assert network("resnet18", norm="group").shapes == (network("resnet18").shapes[0], {})


def expected_law(name, path, kernel):
    """("uniform", bound), ("normal", deviation) or ("constant", value) for the tensor at a path."""
    if path[-2] == "norm":
        return "constant", float(path[-1] in ("scale", "var"))
    fan_in, fan_out = math.prod(kernel[:-1]), math.prod(kernel[:-2]) * kernel[-1]
    first, head = path[:2] == ("features", "0"), path[0] != "features"
    default = "uniform", fan_in**-0.5
    if name in ("cnn2", "mlp", "shufflenet_v2") or (name == "resnet18" and head):
        return default
    if path[-1] == "bias":
        return "constant", 0.0
    if name == "densenet121":
        return default if head else ("normal", math.sqrt(2 / fan_in))
    if head:
        return ("uniform", 10**-0.5) if name == "efficientnet_b0" else ("normal", 0.01)
    return default if first and name != "mobilenet_v2" else ("normal", math.sqrt(2 / fan_out))


@pytest.mark.parametrize("name", ["mlp", "cnn2", *DEEP])
def test_initial_weights_follow_their_laws(name):
    built = network(name)
    params, buffers = built.init(0)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, buffers), built.shapes)
    flat = jax.device_get(flatten_dict(params) | flatten_dict(buffers))
    for path, values in flat.items():
        law, scale = expected_law(name, path, np.shape(flat.get((*path[:-1], "kernel"))))
        if law == "constant":
            assert (values == scale).all(), path
            continue
        standard, error = values / (scale / math.sqrt(3) if law == "uniform" else scale), values.size**-0.5
        assert abs(standard.mean()) < 4.5 * error, path
        assert abs(np.sqrt(np.square(standard).mean()) - 1) < 3.5 * error, path
        assert (np.abs(standard).max() < 1.7321) == (law == "uniform"), path


def test_the_seed_alone_decides_the_weights():
    built = network("cnn4", GREY)
    first, again, other = (jax.device_get(built.init(seed)[0]) for seed in (1, 1, 2))
    chex.assert_trees_all_equal(first, again)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, first, other)))
    assert np.corrcoef(first["convs"]["0"]["bias"], first["convs"]["1"]["bias"])[0, 1] < 0.9


def test_a_factory_gives_the_same_weights_under_jit():
    def kernel(key):
        return MODELS.find("mlp")(input_shape=(2, 2, 1), num_classes=2, rngs=nnx.Rngs(key)).dense[0].kernel[...]

    chex.assert_trees_all_equal(jax.jit(kernel)(jax.random.key(3)), kernel(jax.random.key(3)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cnn2", {"shape": (3, 8, 1)}, "model 'cnn2'.*at least 4×4 pixels, not 3×8"),
        ("densenet121", {"shape": (16, 16, 3)}, "at least 28×28 pixels"),
        ("resnet18", {"norm": "layer"}, "'batch' or 'group'"),
        ("resnet18", {"nrom": "group"}, "Did you mean 'norm'"),
        ("mlp", {"precision": "float16"}, "unknown precision"),
    ],
)
def test_bad_settings_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        network(name, **settings)


@pytest.mark.parametrize("name", ["lenet", "cnn2"])
@pytest.mark.parametrize("shape", [(4, 5, 1), (37, 50, 3)])
def test_small_networks_take_other_shapes(name, shape):
    built = network(name, shape, 7)
    logits, _ = jax.eval_shape(lambda *state: built.apply(*state, jnp.zeros((2, *shape)), train=True), *built.shapes)
    chex.assert_shape(logits, (2, 7))


def test_activation_estimate_covers_the_largest_map_and_follows_batch_and_precision():
    full, half = network("cnn2", GREY), network("cnn2", GREY, precision="bfloat16")
    first_map = 64 * 28 * 28 * 32 * 4
    assert first_map < full.activation_bytes(64) < 4 * first_map
    assert full.activation_bytes(128) == 2 * full.activation_bytes(64)
    float32_images = 64 * 28 * 28 * 4
    assert full.activation_bytes(64) - float32_images == 2 * (half.activation_bytes(64) - float32_images)


def test_equal_arguments_share_one_network():
    assert network("simple_cnn", GREY) is network("cnn2", GREY)
    assert network("resnet18") is network("resnet18", norm="batch")


def training_step(built):
    """Gradients, logits and buffers of a masked loss, for lanes spread over a device mesh."""

    def loss(params, buffers, images, mask, key):
        logits, buffers = built.apply(params, buffers, images, train=True, mask=mask, key=key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(images)))
        return losses.mean(where=mask), (logits, buffers)

    mesh, lanes = Mesh(jax.devices()[:1], ("lanes",)), PartitionSpec("lanes")
    return jax.jit(jax.shard_map(jax.vmap(jax.grad(loss, has_aux=True)), mesh=mesh, in_specs=lanes, out_specs=lanes))


def one_lane(state, images, real, seed=0):
    arrays = jax.tree.map(lambda leaf: np.asarray(leaf)[None], (*state, images, np.arange(len(images)) < real))
    return *arrays, jax.random.split(jax.random.key(seed), 1)


def test_bfloat16_is_close_to_float32_and_returns_float32():
    full, half = network("cnn2", GREY), network("cnn2", GREY, precision="bfloat16")
    arguments = one_lane(full.init(0), noise(4, *GREY), 4)
    exact, rounded = jax.device_get([training_step(built)(*arguments) for built in (full, half)])
    chex.assert_trees_all_equal_shapes_and_dtypes(exact, rounded)
    assert 0 < np.abs(exact[1][0] - rounded[1][0]).max() < 0.01
    for want, got in zip(jax.tree.leaves(exact[0]), jax.tree.leaves(rounded[0]), strict=True):
        assert np.linalg.norm(want - got) < 0.25 * np.linalg.norm(want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in DEEP), ("mobilenet_v3_small", {"norm": "group", "precision": "bfloat16"})],
)
def test_a_deep_network_trains_on_its_real_examples_only(name, settings):
    built = network(name, GREY, **settings)
    step, state, images = training_step(built), built.init(0), noise(6, *GREY)

    def run(images, real, seed=0):
        gradients, (logits, buffers) = jax.device_get(step(*one_lane(state, images, real, seed)))
        return gradients, logits[0, :real], buffers

    result = run(images, 4)
    assert all(leaf.dtype == np.float32 and np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    assert result[0]["features"]["0"]["conv"]["kernel"].any()
    jax.tree.map(np.testing.assert_array_equal, result, run(np.concatenate([images[:4], 100 * images[4:]]), 4))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run(images, 1)))
    has_dropout = name.startswith(("mobilenet", "efficientnet"))
    assert np.array_equal(result[1], run(images, 4, seed=1)[1]) != has_dropout
