"""3DFed and Chameleon, against known answers and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fljax
from fljax import tree
from fljax.attacks import chameleon, three_dfed
from fljax.attacks.contrastive import contrast
from tests import tiny

MALICIOUS = np.arange(8) % 3 == 1
IDLE = 5


def round_of(attackers=0.5):
    """Updates of two layers, in which the first weights of `hidden` never move."""
    rng = np.random.default_rng(0)
    updates = {"head": rng.standard_normal((8, 6, 3), "f"), "hidden": rng.standard_normal((8, 4, 6), "f")}
    updates["hidden"][:, 0, :IDLE] = 0
    return tree.scale(updates, np.where(MALICIOUS, attackers, 1).astype("f"))


@jax.jit
def send(updates, seed=0, step=None, state=None, malicious=MALICIOUS):
    step = jax.tree.map(lambda x: 0 * x[0], updates) if step is None else step
    given = dict(malicious=malicious, previous_update=step, key=jax.random.key(seed), state=state, server_lr=0.1)
    return three_dfed.run(updates, given)


@pytest.mark.parametrize("attackers", [0.01, 0.5, 10.0], ids=["at most max_scale", "lengthened", "never shortened"])
def test_3dfed_sends_one_backdoor_under_masks_that_cancel(attackers):
    updates = round_of(attackers)
    (sent, state), _ = send(updates)
    rows = np.asarray(tree.flatten(updates))
    mean = rows[MALICIOUS].mean(axis=0)
    backdoor = mean * np.clip(np.median(np.linalg.norm(rows[~MALICIOUS], axis=1)) / np.linalg.norm(mean), 1, 5)
    added = (np.asarray(tree.flatten(sent))[MALICIOUS] - backdoor) / np.linalg.norm(backdoor)
    masks, indicators = np.split(added, [18], axis=1)
    np.testing.assert_allclose(masks.sum(axis=0), 0, atol=1e-5)
    assert np.sqrt(np.square(masks).sum(axis=1).mean()) == pytest.approx(float(state.alpha), rel=1e-4)
    np.testing.assert_allclose(indicators, 0.1 * np.eye(3, 24), atol=1e-5)


@pytest.mark.parametrize("accepted", [0, 2, 3])
def test_3dfed_reads_who_was_accepted_and_keeps_an_alpha_that_worked(accepted):
    updates = round_of()
    (sent, state), first = send(updates)
    kept = ~MALICIOUS | (np.cumsum(MALICIOUS) <= accepted)
    (_, after), records = send(updates, 1, tree.weighted_sum(sent, 0.1 * kept / kept.sum()), state)
    assert np.isnan(first["accepted"])
    assert records["accepted"] == pytest.approx(accepted / 3)
    assert (after.alpha == state.alpha) == (accepted == 3)


def test_3dfed_keeps_its_alpha_after_a_round_without_attackers():
    state = send(round_of(), malicious=np.zeros(8, bool))[0].state
    assert send(round_of(), 1, state=state)[0].state.alpha == state.alpha


def test_3dfeds_constraint():
    loss = three_dfed.loss(2.0, params=jnp.array([4.0, 5.0]), global_params=jnp.ones(2), beta=0.4)
    assert loss == pytest.approx(0.6 * 2 + 0.4 * 5)


def supervised_contrast(features, labels, temperature):
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    for i, label in enumerate(labels):
        others = np.arange(len(labels)) != i
        odds = np.exp(units[others] @ units[i] / temperature)
        peers = odds[labels[others] == label]
        yield -np.log(peers / odds.sum()).mean() if len(peers) else 0.0


def test_chameleon_trains_the_features_by_contrast_and_the_output_layer_by_the_task():
    rng, labels, count = np.random.default_rng(0), np.array([2, 2, 0, 1, 2, 0, 1, 1]), 6
    images, params = rng.standard_normal((8, 5), "f"), [rng.standard_normal(shape, "f") for shape in [(5, 4), (4, 3)]]
    losses = optax.softmax_cross_entropy_with_integer_labels

    def model(inputs, params):
        return jnp.tanh(inputs @ params[0]) @ params[1]

    def total(params):
        batch = dict(images=images, labels=labels, count=count, model=model, losses=losses)
        return chameleon.loss(0.0, params=params, beta=6.0, temperature=0.5, weight=0.2, **batch)

    def encoder(hidden):
        each = list(supervised_contrast(np.tanh(images[:count] @ hidden), labels[:count], 0.5))
        return 0.2 * np.mean(np.where(labels[:count] == 2, 6, 1) * each)

    def head(kernel):
        return losses(model(images, [params[0], kernel]), labels)[:count].mean()

    value, gradient = jax.jit(jax.value_and_grad(total))(params)
    assert value == pytest.approx(encoder(params[0]) + float(head(params[1])), rel=1e-5)
    np.testing.assert_allclose(gradient[1], jax.grad(head)(params[1]), atol=1e-6)
    nudge = 1e-6 * rng.normal(size=(5, 4))
    slope = (encoder(params[0] + nudge) - encoder(params[0] - nudge)) / 2
    assert np.vdot(gradient[0], nudge) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_the_contrast_has_a_gradient_with_one_example_and_with_dead_features(count):
    def total(features):
        return contrast(features, jnp.zeros(3, int), jnp.arange(3) < count, 0.07).sum()

    assert np.isfinite(jax.jit(jax.grad(total))(jnp.eye(3).at[0].set(0))).all()


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefgh"), rng.integers(3, 8))) for _ in range(300)]
    pd.DataFrame({"text": texts, "label": np.arange(300) % 3}).to_csv(tmp_path / "data.csv", index=False)
    return {"name": str(tmp_path / "data.csv"), "text": "text"}


def words(then):
    return {"name": "word_trigger", "phrase": "a b", "then": then}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no test set")
@pytest.mark.parametrize("model", ["cnn2", tiny.Normed, "bag"], ids=["convolutions", "batch norm", "text"])
def test_both_follow_any_trigger(model, table, tmp_path):
    then = ["chameleon", "3dfed"]
    own = {"dataset": table | {"label": "label"}, "attack": words(then)} if model == "bag" else {}
    study = tiny.study(model=model, rounds=2, aggregator="mars", attack={"name": "blended", "then": then})
    results = fljax.run(study | own | {"execution": {"floors": False}}, tmp_path / "results")
    assert results.cells["status"].tolist() == ["done"]
    assert results.clients["malicious"].any()
    assert np.isfinite(results.clients["score"]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no test set")
def test_chameleon_refuses_next_token_prediction(table, tmp_path):
    with pytest.raises(fljax.InputError, match="does not fit next-token prediction"):
        fljax.run(tiny.study(dataset=table, model="gru", attack=words("chameleon")), tmp_path / "results")
