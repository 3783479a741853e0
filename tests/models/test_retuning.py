import functools

import chex
import jax
import pytest
from flax import nnx

from fljax.models import as_model, build_network
from fljax.models.tuned.retuning import call_retuned
from tests.models.support import noise


def conv(outputs=6, size=(3, 3), **settings):
    return lambda: nnx.Conv(4, outputs, size, rngs=nnx.Rngs(0), **settings)


def pool(*arguments, fn=nnx.max_pool):
    return lambda: lambda x: fn(x, *arguments)


MATCHED = {
    "3×3": conv(),
    "5×5": conv(size=(5, 5)),
    "stride 2": conv(strides=2, padding=1),
    "depthwise": conv(4, feature_group_count=4),
    "2×2 pool": pool((2, 2), (2, 2)),
    "3×3 pool": pool((3, 3), (2, 2), [(1, 1), (1, 1)]),
}
LEFT = {
    "unpadded": conv(padding="VALID"),
    "padded on one side": conv(strides=2),
    "two strides": conv(strides=(1, 2), padding=1),
    "dilated": conv(kernel_dilation=2, padding=1),
    "oblong": conv(size=(3, 5), padding=1),
    "two groups": conv(feature_group_count=2),
    "two outputs a channel": conv(8, feature_group_count=4),
    "stated precision": conv(precision="highest"),
    "along one axis": conv(size=(3,)),
    "overlapping pool": pool((2, 2), (1, 1)),
    "pool of a padded edge": pool((2, 2), (2, 2), "SAME"),
    "average": pool((2, 2), (2, 2), fn=nnx.avg_pool),
}


@pytest.mark.parametrize("name", [*MATCHED, *LEFT])
def test_only_matching_operations_are_replaced_and_nothing_changes(name):
    stock, x = (MATCHED | LEFT)[name](), noise(2, 8, 7, 4)

    def tuned(x):
        return call_retuned(functools.partial(stock, x))

    assert ("platform_index" in str(jax.make_jaxpr(tuned)(x))) == (name in MATCHED)
    results = [jax.jit(jax.value_and_grad(lambda x, fn=fn: (fn(x) ** 2).mean()))(x) for fn in (tuned, stock)]
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-6)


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
