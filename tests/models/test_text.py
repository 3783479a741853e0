import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fljax.errors import InputError
from fljax.models import MODELS, build_network, default_model
from fljax.models.layers import project
from fljax.models.sequences import attend, visible
from tests.models.support import noise

VOCABULARY = 12
SMALL = {"bag": {}, "gru": {"width": 16, "embedding": 8}, "transformer": {"width": 16, "layers": 1, "heads": 2}}
CASES = [("bag", False), ("gru", False), ("gru", True), ("transformer", False), ("transformer", True)]
TEXTS = np.array([[3, 1, 4, 1, 5, 9], [2, 7, 11, -1, -1, -1], [-1] * 6])


def network(name, next_token, length=6, **given):
    sizes = {"input_shape": (length,), "num_classes": VOCABULARY if next_token else 2, "vocab_size": VOCABULARY}
    return build_network(MODELS.find(name), SMALL.get(name, {}), kind="text", next_token=next_token, **sizes, **given)


def logits(built, params, tokens):
    return np.asarray(jax.jit(lambda params, tokens: built.apply(params, {}, tokens, train=False)[0])(params, tokens))


@pytest.mark.parametrize(("name", "next_token"), CASES)
def test_neither_padding_nor_the_future_changes_an_output(name, next_token):
    built = network(name, next_token)
    params = built.init(0)[0]
    padded, bare = logits(built, params, TEXTS), logits(network(name, next_token, 3), params, TEXTS[:2, :3])
    assert np.isfinite(padded).all()
    np.testing.assert_allclose(*((padded[:2, :3], bare) if next_token else (padded[1], bare[1])), atol=1e-5)
    assert np.abs(bare[0] - bare[1]).max() > 1e-3


@pytest.mark.parametrize(("name", "next_token"), CASES)
def test_they_learn_under_the_default_optimiser(name, next_token):
    """A text counts up or down, or else its class is whether it holds the token 0."""
    random = np.random.default_rng(0)
    if next_token:
        texts = (random.integers(12, size=(256, 1)) + random.choice([-1, 1], (256, 1)) * np.arange(7)) % VOCABULARY
        x, y = texts[:, :-1], texts[:, 1:]
    else:
        x = random.integers(VOCABULARY, size=(256, 6))
        y = (x == 0).any(axis=1).astype(int)
    built, sgd = network(name, next_token), optax.sgd(0.05, 0.9)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(built.apply(params, {}, x, train=True)[0], y).mean()

    def step(_, state):
        changes, velocity = sgd.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], changes), velocity

    def accuracy(params):
        params = jax.lax.fori_loop(0, 80, step, (params, sgd.init(params)))[0]
        right = built.apply(params, {}, x, train=False)[0].argmax(-1) == y
        return (right[:, 1:] if next_token else right).mean()

    assert jax.jit(accuracy)(built.init(0)[0]) > 0.95


@pytest.mark.parametrize("name", SMALL)
def test_bfloat16_reaches_the_products_and_not_the_tokens(name):
    built = network(name, False, precision="bfloat16")
    traced = jax.make_jaxpr(lambda params: built.apply(params, {}, TEXTS, train=True)[0])(built.shapes[0])
    products = [line for line in str(traced).splitlines() if "= dot_general" in line]
    assert products and all(":bf16[" in line for line in products)
    assert traced.out_avals[0].dtype == jnp.float32 and traced.consts[0].dtype == jnp.int32


@pytest.mark.parametrize("causal", [False, True])
def test_attention_equals_the_stock_one_in_values_and_gradients(causal):
    projected, real, weights = noise(2, 6, 24), TEXTS[:2] >= 0, noise(2, 6, 8, seed=1)

    def stock(projected):
        parts = [part.reshape(2, 6, 2, 4) for part in jnp.split(projected, 3, -1)]
        mask = None if causal else real[:, None, None]
        return (jax.nn.dot_product_attention(*parts, mask=mask, is_causal=causal).reshape(2, 6, 8) * weights).sum()

    def own(projected):
        return (attend(projected, visible(real, causal), 2) * weights).sum()

    chex.assert_trees_all_close(*(jax.jit(jax.value_and_grad(f))(projected) for f in (own, stock)), atol=1e-5)


@pytest.mark.parametrize("outputs", [2, 8])
def test_a_projection_has_the_stock_gradients(outputs):
    def gradients(product):
        return jax.jit(jax.grad(lambda pair: jnp.sin(product(*pair)).sum()))((noise(2, 3, 4), noise(4, outputs)))

    chex.assert_trees_all_close(gradients(project), gradients(jnp.matmul), atol=1e-5)


def test_a_model_of_another_kind_is_refused_with_those_that_fit():
    with pytest.raises(InputError, match=r"'cnn2' is for images, not for text classification\. Choose from: bag, gru"):
        network("cnn2", False)
    with pytest.raises(
        InputError, match=r"not for next-token prediction\. Choose from: gru, pretrained, transformer\."
    ):
        network("bag", True)
    with pytest.raises(InputError, match=r"not for tables\. Choose from: mlp\."):
        build_network(MODELS.find("gru"), {}, input_shape=(5,), num_classes=2, kind="tables")


def test_each_default_model_fits():
    for next_token in (False, True):
        assert network(default_model("text", next_token), next_token).shapes[0]
    table = build_network(MODELS.find(default_model("tables")), {}, input_shape=(5,), num_classes=3, kind="tables")
    assert table.shapes[0]["dense"]["0"]["kernel"].shape == (5, 256)
