import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fljax.errors import InputError
from fljax.models import as_model, build_network, layers
from fljax.models.blocks import Chain, DenseLayer, InvertedBlock, Style, Transition
from fljax.models.deep import Classifier
from fljax.models.initialisers import WeightSampler, he_in
from fljax.models.tuned import accelerator, normalisation, strips, tiles, windows
from fljax.models.tuned.windows import Slide, Window
from tests.models.support import noise, stock_conv, stock_max_pool

pytestmark = pytest.mark.optimised


def value_and_gradients(fn, *arrays):
    """For each of the lanes along the first axis, with a fixed random cotangent."""

    def lane(*arrays):
        value, pull = jax.vjp(fn, *arrays)
        return value, pull(noise(*value.shape, seed=9).astype(value.dtype))

    return jax.device_get(jax.jit(jax.vmap(lane))(*arrays))


@pytest.mark.parametrize(("size", "sides"), [(2, (4, 6)), (2, (7, 5)), (3, (6, 4)), (3, (7, 5)), (3, (1, 2))], ids=str)
def test_max_pool_equals_the_stock_one_even_with_ties(size, sides):
    x = noise(2, 2, *sides, 3).round() - 1
    tuned, stock = (functools.partial(fn, size=size) for fn in (layers.max_pool, stock_max_pool))
    expected = value_and_gradients(stock, x)
    chex.assert_trees_all_close(value_and_gradients(tuned, x), expected, atol=1e-6)
    np.testing.assert_array_equal(jax.jit(jax.vmap(tuned))(x), expected[0])


@pytest.mark.parametrize(("sides", "padded"), [((6, 4), True), ((7, 5), True), ((7, 8), False)], ids=str)
def test_a_thin_convolution_and_its_pool_equal_the_stock_ones_even_with_ties(sides, padded):
    arrays = noise(2, 3, *sides, 2).round(), noise(2, 3, 3, 2, 5, seed=1).round()
    tuned = functools.partial(layers.conv_pool, window=Window.square(3, 1, padded))

    def stock(x, kernel):
        return stock_max_pool(stock_conv(x, kernel, 1, padded), 2)

    chex.assert_trees_all_close(value_and_gradients(tuned, *arrays), value_and_gradients(stock, *arrays), atol=1e-5)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_kernels_gradient_summed_in_blocks_equals_the_stock_one(stride):
    """Whole numbers, whose sums over thousands of positions are exact in any order."""
    x, kernel = noise(4, 41, 40, 4).round(), noise(3, 3, 4, 3, seed=1).round()
    tuned, stock = (
        jax.jit(jax.grad(lambda x, w, fn=fn: jnp.sum(fn(x, w, stride) ** 2), (0, 1)))(x, kernel)
        for fn in (layers.conv, stock_conv)
    )
    chex.assert_trees_all_equal(tuned, stock)


@pytest.mark.parametrize("size", [2, 3])
def test_max_pool_gives_the_gradient_to_the_first_maximum(size):
    x = np.array([[0, 1], [1, 1]], np.float32).reshape(1, 2, 2, 1)
    gradient = jax.jit(jax.grad(lambda x: layers.max_pool(x, size).sum()))(x)
    assert gradient.ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("sides", "kernel", "stride"),
    [
        *[((5, 4), (3, 3, 1, 4), stride) for stride in (1, 2)],
        ((7, 4), (5, 5, 1, 4), 2),
        ((2, 2), (5, 5, 1, 4), 1),
        ((2, 1), (3, 3, 1, 4), 2),
        ((1, 1), (5, 5, 1, 4), 1),
        *[((5, 4), (1, 1, 4, 3), stride) for stride in (1, 2)],
        *[((2, 2), (3, 3, 4, 3), stride) for stride in (1, 2)],
        ((1, 2), (3, 3, 4, 3), 1),
        ((1, 1), (3, 3, 4, 3), 1),
        *[((5, 4), (3, 3, 4, 3), stride) for stride in (1, 2)],
        ((9, 3), (7, 7, 4, 3), 2),
    ],
    ids=str,
)
def test_convolutions_equal_the_stock_one(sides, kernel, stride):
    arrays = noise(2, 3, *sides, 4), noise(2, *kernel, seed=1)
    tuned, stock = (functools.partial(fn, stride=stride) for fn in (layers.conv, stock_conv))
    chex.assert_trees_all_close(value_and_gradients(tuned, *arrays), value_and_gradients(stock, *arrays), atol=2e-5)


def sliding(rows, columns=None):
    return Window(Slide(*rows), Slide(*(columns or rows)))


WINDOWS = {
    "padded": sliding((3, 1, (1, 1))),
    "unpadded": sliding((3, 1, (0, 0))),
    "lopsided": sliding((3, 1, (2, 0)), (3, 1, (0, 1))),
    "stride 2": sliding((3, 2, (1, 1))),
    "even": sliding((4, 2, (1, 2)), (2, 1, (0, 1))),
    "with gaps": sliding((1, 2, (0, 0)), (2, 3, (0, 0))),
    "large": sliding((7, 2, (3, 3)), (5, 1, (0, 0))),
}


@pytest.mark.parametrize("form", [layers.convolve, accelerator.conv], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("inputs", [4, 1], ids=["full", "depthwise"])
@pytest.mark.parametrize("name", WINDOWS)
def test_convolutions_of_any_window_equal_the_stock_one(name, inputs, form):
    window = WINDOWS[name]
    arrays = noise(2, 3, 9, 6, 4), noise(2, *window.size, inputs, 4, seed=1)
    tuned, stock = (functools.partial(fn, window=window) for fn in (form, windows.stock_conv))
    chex.assert_trees_all_close(value_and_gradients(tuned, *arrays), value_and_gradients(stock, *arrays), atol=2e-5)


def test_an_accelerators_convolution_has_the_stock_gradients_under_shared_weights_and_at_second_order():
    x, kernels = noise(2, 3, 2, 7, 6, 4) / 2, noise(2, 3, 3, 4, 5, seed=1) / 2

    def gradients(conv):
        def loss(kernel, x):
            return jnp.sum(jnp.sin(conv(x, kernel, WINDOWS["stride 2"])))

        by_client = jax.vmap(jax.vmap(jax.grad(loss), (None, 0)))
        second = jax.grad(lambda *arrays: jnp.mean(by_client(*arrays) ** 2), (0, 1))
        return jax.jit(lambda *arrays: (by_client(*arrays), second(*arrays)))(kernels, x)

    chex.assert_trees_all_close(gradients(accelerator.conv), gradients(windows.stock_conv), atol=2e-5)


@pytest.mark.parametrize("form", [strips, tiles], ids=["strips", "tiles"])
@pytest.mark.parametrize(
    ("batch", "sides", "name"),
    [
        *[(3, (4, 1), "padded"), (3, (5, 4), "padded"), (2, (7, 3), "padded"), (2, (14, 6), "padded")],
        *[(4, (41, 40), "padded"), (2, (10, 7), "unpadded"), (2, (8, 9), "lopsided")],
    ],
    ids=str,
)
def test_winograds_convolution_equals_the_stock_one(batch, sides, name, form):
    arrays = noise(2, batch, *sides, 9), noise(2, 3, 3, 9, 5, seed=1)
    tuned, stock = (functools.partial(fn, window=WINDOWS[name]) for fn in (form.conv, windows.stock_conv))
    for got, want in zip(*(jax.tree.leaves(value_and_gradients(fn, *arrays)) for fn in (tuned, stock)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(("side", "form"), [(14, strips), (16, tiles)])
def test_float32_gets_winograds_convolution_and_bfloat16_does_not(side, form):
    x, kernel = noise(2, side, side, 32), noise(3, 3, 32, 64, seed=1)
    want = jax.jit(form.conv, static_argnums=2)(x, kernel, WINDOWS["padded"])
    np.testing.assert_array_equal(layers.conv(x, kernel, 1), want)
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    np.testing.assert_array_equal(layers.conv(x, kernel, 1), stock_conv(x, kernel, 1))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_gets_its_convolutions_and_no_platform_a_scatter_or_stuffed_zeros(platform):
    def loss(x, depthwise, pointwise):
        return layers.conv(layers.max_pool(layers.conv(x, depthwise, 2), 2), pointwise, 1).sum()

    step = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2))))
    arrays = noise(2, 3, 8, 8, 4), noise(2, 3, 3, 1, 4), noise(2, 1, 1, 4, 5)
    program = jax.export.export(step, platforms=[platform])(*arrays).mlir_module()
    assert ("stablehlo.convolution" in program) == (platform != "cpu")
    assert "stablehlo.dot_general" in program
    assert not re.search(r"stablehlo\.\w*scatter", program)
    assert "lhs_dilate = [2" not in program


@pytest.mark.parametrize(("ours", "stock"), [(layers.relu, jax.nn.relu), (layers.relu6, jax.nn.relu6)])
def test_the_activations_equal_the_stock_ones_even_at_their_corners(ours, stock):
    x = np.array([[-np.inf, -1, -0.0, 0, 1e-30, 3, 6, 7, np.inf]], np.float32)
    chex.assert_trees_all_equal(value_and_gradients(ours, x), value_and_gradients(stock, x))
    assert np.isnan(ours(np.float32("nan")))


@pytest.mark.parametrize("mask", [None, np.array([True, True, True, False, False])])
def test_batch_norm_equals_the_stock_one_on_the_real_examples(mask):
    real = 5 if mask is None else 3

    def stock(x, scale, bias):
        y = jax.nn.standardize(x[:real], (0, 1, 2), epsilon=1e-3) * scale + bias
        return jnp.pad(y, [(0, 5 - real), (0, 0), (0, 0), (0, 0)])

    arrays = noise(2, 5, 3, 2, 4) + 1, noise(2, 4, seed=1), noise(2, 4, seed=2)
    tuned = value_and_gradients(lambda *arrays: normalisation.batch_norm(*arrays, mask, 1e-3)[0], *arrays)
    chex.assert_trees_all_close(tuned, value_and_gradients(stock, *arrays), atol=2e-5)


@jax.jit
def normalise(x, mask):
    layer = layers.BatchNorm(WeightSampler(nnx.Rngs(0)), x.shape[-1], eps=1e-5, momentum=0.1)
    return layer(x, layers.Mode(True, mask)).ravel(), layer.mean[0], layer.var[0]


@pytest.mark.parametrize("offset", [0, 10_000])
def test_batch_norm_divides_by_the_biased_variance_and_stores_the_unbiased(offset):
    x = offset + np.array([1, 3, np.inf], np.float32).reshape(3, 1, 1, 1)
    y, mean, var = normalise(x, np.arange(3) < 2)
    np.testing.assert_allclose(y, [-1, 1, 0], atol=1e-5)
    np.testing.assert_allclose([mean, var], [0.1 * (offset + 2), 0.9 + 0.1 * 2], rtol=1e-6)


@pytest.mark.parametrize("real", [0, 1])
def test_batch_norm_keeps_what_too_few_values_cannot_estimate(real):
    y, mean, var = normalise(np.array([5, 3, 8], np.float32).reshape(3, 1, 1, 1), np.arange(3) < real)
    assert (y.tolist(), mean, var) == ([0, 0, 0], 0.5 * real, 1)


@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("train", [True, False])
def test_a_dense_block_equals_one_that_normalises_its_whole_input_in_every_layer(norm, train):
    def build(rngs):
        style = Style(WeightSampler(rngs), norm, he_in)
        return Chain(DenseLayer(style, 4, 2), DenseLayer(style, 6, 2), Transition(style, 8))

    graph, params, statistics = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param, ...)
    seeds = itertools.count()
    params, statistics = jax.tree.map(lambda leaf: 1 + noise(*leaf.shape, seed=next(seeds)) / 4, (params, statistics))
    x, mode = noise(5, 4, 4, 4) + 2, layers.Mode(train, np.arange(5) < 3)

    def plain(block, x, mode):
        *dense, transition = block.layers
        for layer in dense:
            x = jnp.concatenate([x, layer.conv(layer.bottleneck(x, mode))], -1)
        return transition(x, mode)

    def outcome(forward):
        def loss(params, x):
            block = nnx.merge(graph, params, statistics, copy=True)
            y = forward(block, x, mode)[:3]
            return jnp.mean(y * noise(*y.shape)), (y, nnx.state(block, nnx.BatchStat))

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)

    chex.assert_trees_all_close(outcome(Chain.__call__), outcome(plain), rtol=1e-4, atol=1e-4)


def test_group_norm_equals_the_stock_one():
    def both(x):
        ours = layers.GroupNorm(WeightSampler(nnx.Rngs(0)), 6, eps=1e-5)(x, layers.Mode(True, None))
        return ours, nnx.GroupNorm(6, num_groups=2, epsilon=1e-5, rngs=nnx.Rngs(0))(x)

    np.testing.assert_allclose(*jax.jit(both)(noise(2, 3, 3, 6)), atol=1e-5)


def test_adaptive_average_uses_overlapping_windows_and_puts_channels_first():
    x, windows = noise(1, 7, 7, 2), [slice(0, 2), slice(1, 4), slice(3, 6), slice(5, 7)]
    expected = [x[0, rows, columns, channel].mean() for channel in (0, 1) for rows in windows for columns in windows]
    np.testing.assert_allclose(jax.jit(lambda x: layers.adaptive_average(x, 4))(x)[0], expected, atol=1e-6)


def test_dropout_drops_at_its_rate_and_keeps_the_mean():
    factors = np.asarray(jax.jit(lambda key: layers.keep_factors(key, 0.2, (10_000,)))(jax.random.key(0)))
    assert set(factors) == {0, 1.25}
    assert (factors == 0).mean() == pytest.approx(0.2, abs=0.015)


def test_stochastic_depth_drops_whole_branches_by_depth_and_key():
    def two_blocks(rngs):
        style = Style(WeightSampler(rngs), "group", he_in)
        blocks = [InvertedBlock(style, (8, 8, 8), 3, 1) for _ in range(2)]
        return Classifier(blocks, layers.Dense(style.weights, 8, 2), stochastic_depth=0.4)

    built = build_network(as_model(two_blocks), {}, input_shape=(1, 1, 8), num_classes=2)
    apply = functools.partial(jax.jit(built.apply, static_argnames="train"), *built.init(0), train=True)
    same_images = np.repeat(noise(1, 1, 1, 8), 1000, axis=0)
    first, again, other = (np.asarray(apply(same_images, key=jax.random.key(seed))[0][:, 0]) for seed in (0, 0, 1))
    share = np.isclose(first, first[0], atol=1e-5).mean()
    assert min(share, 1 - share) == pytest.approx(0.4 * 1 / 2, abs=0.04)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    with pytest.raises(InputError, match="Pass a key"):
        apply(same_images)
