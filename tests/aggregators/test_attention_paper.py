import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax.aggregators import attention_paper
from fljax.aggregators.learned import attention as attending
from fljax.aggregators.learned.attention import attend
from fljax.aggregators.learned.encoder import Encoder, initial_weights
from fljax.aggregators.learned.features import pca_features
from fljax.aggregators.learned.options import Recipe
from fljax.aggregators.learned.training import Passes, Rounds, detection, distance_to_benign, loss, train_encoder
from fljax.errors import InputError
from tests.aggregators.support import nest, rows, unnest
from tests.reference import cases

VARIANTS = pytest.mark.parametrize(
    "variant", [jax.jit, pytest.param(lambda fn: fn, marks=pytest.mark.slow)], ids=["jit", "plain"]
)
PASSES = Passes(5, 10.0, 0.5, "median_lower")
UNTRAINED = Encoder(initial_weights(6 + 1 + 8, True, np.random.default_rng(0)))
rule = jax.jit(functools.partial(attention_paper, encoder=UNTRAINED))


def split(matrix, sizes):
    return np.split(matrix, np.cumsum(sizes)[:-1], axis=1)


@VARIANTS
@pytest.mark.parametrize("case", cases("attention_pca"))
def test_feature_vectors(case, variant):
    features = variant(functools.partial(pca_features, components=case.params["components"]))
    case.check(features(split(case.inputs["updates"], case.params["layer_sizes"])), case.expected["features"])


@VARIANTS
@pytest.mark.parametrize("case", [*cases("attention"), *cases("attention_mean_init")])
def test_attention_vectors(case, variant, monkeypatch):
    inputs, want, options = case.inputs, case.expected, dict(case.params)
    weights, valid = {"query_w1": inputs["w1"], "query_w2": inputs["w2"]}, np.ones(len(inputs["updates"]), bool)
    passes = Passes(*(options[name] for name in Passes._fields))
    example = Rounds(jnp.asarray(inputs["features"]), valid, inputs["benign"] == 1)
    raw, query, _ = variant(lambda: attend(weights, example.features, valid, *passes))()
    case.check(raw, want["raw_weights"])
    case.check(query, want["query"])
    case.check(distance_to_benign(query, example), want["loss"])
    monkeypatch.setattr(attending, "pca_features", lambda *_: example.features)  # the source's signs are arbitrary
    shared = functools.partial(attention_paper, encoder=Encoder(weights))
    sizes = options.pop("layer_sizes")
    flat = variant(functools.partial(shared, layer_sizes=sizes, **options))(inputs["updates"])
    nested = variant(functools.partial(shared, **options))({"layers": split(inputs["updates"], sizes)})
    for update, got in ((flat.update, flat.weights), (np.concatenate(nested.update["layers"]), nested.weights)):
        case.check(update, want["aggregate"])
        case.check(got, want["weights"])


@given(st.integers(0, 1000), st.permutations(range(8)))
def test_the_clients_order_does_not_matter(seed, order):
    x = rows(8, 20, seed)
    first, second = rule(nest(x)), rule(nest(x[order]))
    np.testing.assert_allclose(second.weights, np.asarray(first.weights)[order], atol=1e-3)


def degenerate(kind):
    x = rows(8, 20)
    changed = {"identical": x[0], "zero": 0, "huge": x * 1e14, "tiny": x * 1e-20, "all invalid": np.nan}
    if kind in changed:
        x[:] = changed[kind]
    else:
        x[0], x[1], x[2] = np.nan, np.inf, 1e30
    return x


@pytest.mark.parametrize("kind", ["identical", "zero", "huge", "tiny", "some invalid", "all invalid"])
def test_degenerate_rounds_give_finite_results_and_gradients(kind):
    x = degenerate(kind)
    result, valid = rule(nest(x)), np.abs(x).max(axis=1) < 1e20
    assert np.isfinite(unnest(result.update)).all()
    assert not np.asarray(result.weights)[~valid].any()
    assert float(result.weights.sum()) == pytest.approx(float(valid.any()))
    features = jax.jit(pca_features)(jax.tree.leaves(nest(np.where(valid[:, None], x, 0))))
    example = Rounds(features[None], valid[None], np.arange(8)[None] > 3)
    gradient = jax.jit(jax.grad(loss), static_argnums=2)(UNTRAINED.weights, example, PASSES, 1.0, 1.0)
    assert all(np.isfinite(leaf).all() for leaf in gradient.values())


def test_statistics_are_weighed_but_not_looked_at():
    x = nest(rows(8, 20))
    joint, trainable = {"p": x, "s": rows(8, 3, seed=5)}, {"p": jax.tree.map(lambda _: True, x), "s": False}
    result = jax.jit(functools.partial(attention_paper, encoder=UNTRAINED, trainable=trainable))(joint)
    np.testing.assert_allclose(result.weights, rule(x).weights, atol=1e-6)
    np.testing.assert_allclose(result.update["s"], result.weights @ joint["s"], atol=1e-6)


@pytest.mark.slow
def test_training_learns_a_mark_that_an_untrained_encoder_misses():
    def marked(seed):
        rng = np.random.default_rng(seed)
        benign = rng.permuted(np.tile(np.arange(8) > 1, (200, 1)), axis=1)
        features = rng.normal(size=(200, 8, 6)).astype(np.float32)
        features[..., 0] *= 0.1
        features[..., 0] += np.where(benign, 0, 3)
        return Rounds(features, np.ones_like(benign), benign)

    fitted = [
        train_encoder(
            marked(0), marked(1), PASSES, False, Recipe(steps=n, lr=0.01, caution=3, evenness=1), lambda _: None
        )
        for n in (0, 200)
    ]
    before, after = (detection(weights, marked(2), PASSES) for weights, _ in fitted)
    assert fitted[1][1] < 0.5 * fitted[0][1]
    assert after["recall"] > 0.95
    assert after["precision"] > max(before["precision"], 0.8)


def test_a_file_holds_its_encoder_and_refuses_other_uses(tmp_path):
    path, x = tmp_path / "encoder", nest(rows(8, 20))
    Encoder(UNTRAINED.weights, {"clients": 8, "tensors": [(2, 3), (), (13,)], "model": "toy"}).save(path)
    np.testing.assert_array_equal(jax.jit(functools.partial(attention_paper, encoder=path))(x).weights, rule(x).weights)
    with pytest.raises(InputError, match=r"fitted for 8 clients a round, not 9.*fljax fit"):
        attention_paper(nest(rows(9, 20)), encoder=path)
    with pytest.raises(InputError, match=r"another architecture \(toy"):
        attention_paper(nest(rows(8, 21)), encoder=path)
    with pytest.raises(InputError, match="needs encoder="):
        attention_paper(x)
