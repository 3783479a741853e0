import functools

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fljax.models import as_model, build_network
from fljax.models.tuned.retuning import call_retuned
from tests.models.support import noise


def conv(outputs=6, size=(3, 3), **settings):
    return lambda: nnx.Conv(4, outputs, size, rngs=nnx.Rngs(0), **settings)


def pool(*arguments, fn=nnx.max_pool):
    return lambda: lambda x: fn(x, *arguments)


def in_turn(*makers):
    return lambda: nnx.Sequential(*(make() for make in makers))


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvp(lambda inputs, tangents: (straight_through(*inputs), *tangents))
HALVING = pool((2, 2), (2, 2))
BIASED = conv(bias_init=nnx.initializers.normal(1))
MATCHED = {
    "3×3": conv(),
    "5×5": conv(size=(5, 5)),
    "1×1": conv(size=(1, 1)),
    "stride 2": conv(strides=2, padding=1),
    "unpadded": conv(padding="VALID"),
    "padded on one side": conv(strides=2),
    "two strides": conv(strides=(1, 2), padding=1),
    "oblong": conv(size=(3, 5), padding=1),
    "as large as the image": conv(size=(8, 7), padding="VALID"),
    "along one axis": conv(size=(3,)),
    "channels first": lambda: lambda x: jax.lax.conv(x, noise(5, 8, 3, 2), (1, 1), "SAME"),
    "depthwise": conv(4, feature_group_count=4),
    "2×2 pool": HALVING,
    "3×3 pool": pool((3, 3), (2, 2), [(1, 1), (1, 1)]),
    "overlapping pool": pool((2, 2), (1, 1)),
    "pool of a padded edge": pool((2, 2), (2, 2), "SAME"),
    "pool along one axis": lambda: lambda x: nnx.max_pool(x[0], (3,), (3,)),
    "average": pool((2, 2), (2, 2), fn=nnx.avg_pool),
    "overlapping average": pool((3, 3), (2, 2), "SAME", fn=nnx.avg_pool),
    "pool after bias and ReLU": in_turn(BIASED, lambda: nnx.relu, HALVING),
    "pool after another gradient": in_turn(BIASED, lambda: straight_through, HALVING),
    "pool after a sum by position": in_turn(lambda: lambda x: x + noise(1, 8, 7, 4), HALVING),
}
LEFT = {
    "dilated": conv(kernel_dilation=2, padding=1),
    "padded beyond the kernel": conv(padding=3),
    "two groups": conv(feature_group_count=2),
    "two outputs a channel": conv(8, feature_group_count=4),
    "stated precision": conv(precision="highest"),
    "a large pool": pool((8, 7), (1, 1)),
    "pool over channels": lambda: (
        lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *[(1, 1, 2, 2)] * 2, "VALID")
    ),
}


@pytest.mark.optimised
@pytest.mark.parametrize("name", [*MATCHED, *LEFT])
def test_only_matching_operations_are_replaced_and_nothing_changes(name):
    graph, weights = nnx.split(nnx.Sequential((MATCHED | LEFT)[name]()))
    x = noise(2, 8, 7, 4)

    def stock(weights, x):
        return nnx.merge(graph, weights)(x)

    def tuned(weights, x):
        return call_retuned(functools.partial(stock, weights, x))

    left = {equation.primitive.name for equation in jax.make_jaxpr(tuned)(weights, x).eqns}
    assert left.isdisjoint({"conv_general_dilated", "reduce_window_max", "reduce_window_sum"}) == (name in MATCHED)
    losses = (lambda *arrays, fn=fn: (fn(*arrays) ** 2).mean() + fn(*arrays).mean() for fn in (tuned, stock))
    results = [jax.jit(jax.value_and_grad(loss, (0, 1)))(weights, x) for loss in losses]
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "moved"), [("pool after bias and ReLU", True), ("pool after another gradient", False)]
)
def test_a_pool_goes_before_the_stock_relu_only(name, moved):
    stock = MATCHED[name]()
    program = jax.make_jaxpr(lambda x: call_retuned(functools.partial(stock, x)))(noise(2, 8, 7, 4))
    assert ("thin_conv_pool" in str(program)) == moved


def test_a_users_model_trains_with_tuned_layers_and_keeps_forward_mode_in_inference():
    def stock(rngs):
        flat = functools.partial(jax.lax.collapse, start_dimension=1)
        layers = nnx.Conv(4, 6, (3, 3), rngs=rngs), MATCHED["2×2 pool"](), flat, nnx.Linear(24, 3, rngs=rngs)
        return nnx.Sequential(*layers)

    network = build_network(as_model(stock), {}, input_shape=(4, 4, 4), num_classes=3)
    step = jax.jit(jax.grad(lambda params: network.apply(params, {}, noise(2, 4, 4, 4), train=True)[0].sum()))
    assert "select_and_scatter" not in step.lower(network.shapes[0]).as_text()

    def infer(params):
        return network.apply(params, {}, noise(2, 4, 4, 4), train=False)[0]

    chex.assert_shape(jax.eval_shape(lambda params: jax.jvp(infer, (params,), (params,)), network.shapes[0]), (2, 3))
