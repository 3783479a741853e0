"""The adaptive backdoor, and what it shares with `adaptive`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fljax
from fljax import attacks, tree
from fljax.aggregators import Aggregate
from fljax.attacks.rescaling import rescaling
from fljax.attacks.search import Memory, search
from fljax.engine.poisoning import Poisoner, poisoned_loss
from tests import tiny
from tests.attacks.support import JIT, defence, random_round

KEY = jax.random.key(0)
UPDATES, MALICIOUS = random_round(d=200)
MEAN = UPDATES[~MALICIOUS].mean(axis=0)
TRIGGER = np.float32(np.arange(200) < 20)
POISONED = UPDATES + 30 * TRIGGER * MALICIOUS[:, None]
FASHION = {
    "model": {"name": "mlp", "hidden": [16]},
    "rounds": 60,
    "clients": {"total": 22, "per_round": 11, "epochs": 0.5, "batch_size": 32, "lr": 0.1},
    "attackers": {"count": 4},
    "eval": {"every": 60},
}


@pytest.mark.parametrize("rule", ["multi_krum", pytest.param("meamed", marks=pytest.mark.slow)])
def test_more_gets_through_than_of_the_plain_or_any_clamped_update(rule):
    server, std = defence(rule, f=2), UPDATES[~MALICIOUS].std(axis=0, ddof=1)
    through = jax.jit(lambda rows: (server(tree.where(MALICIOUS, rows, UPDATES)).update - MEAN) @ TRIGGER)
    clamped = [np.clip(POISONED, MEAN - c * std, MEAN + c * std) for c in (0.5, 1, 1.5, 4, 1000)]
    assert through(JIT.send(attacks.evade, POISONED, MALICIOUS, defence=server)) > max(map(through, clamped)) > 0


def test_the_patch_fades_by_the_share_that_got_through():
    plot = attacks.evade.initial_state(UPDATES[:, :2], malicious=MALICIOUS)
    plot = plot._replace(patch=jnp.array([4.0, 0.0]), mean=jnp.ones(2))
    left = [plot.lacking(jnp.array([1 + passed, 7]))[0] for passed in (-1.0, 3.0, 9.0)]
    np.testing.assert_allclose(left, [3.6, 1, 0], atol=1e-6)


@pytest.mark.parametrize("attack", [attacks.evade, pytest.param(attacks.adaptive, marks=pytest.mark.slow)])
def test_attackers_who_know_only_their_own_updates_send_the_same_whatever_the_others_do(attack):
    given = dict(malicious=MALICIOUS, defence=defence("median", f=2), key=KEY, knows="own", budget=8)
    send = jax.jit(lambda rows: attack(rows, **given).updates)
    others = np.where(MALICIOUS[:, None], POISONED, -5 * UPDATES)
    np.testing.assert_array_equal(send(POISONED)[MALICIOUS], send(others)[MALICIOUS])
    np.testing.assert_array_equal(send(others)[~MALICIOUS], others[~MALICIOUS])
    assert np.abs(send(POISONED) - POISONED).max() > 1


def test_the_search_goes_on_through_its_probes_and_keeps_its_winner():
    """Only the seventh probe gains. A round has four evaluations, and after the first two are the last winner's."""
    lines = {"idle": lambda strength: jnp.zeros(1), "good": lambda strength: jnp.ones(1)}
    probes = [("idle", 1.0)] * 6 + [("good", 1.0)] + [("idle", 1.0)] * 9
    step = jax.jit(lambda memory: search(jnp.sum, lines, probes, jnp.zeros((2, 1)), np.arange(2) == 1, memory, 4))
    memory, gains = Memory.empty(), []
    for _ in range(5):
        rows, memory = step(memory)
        gains.append(float(rows.sum()))
    assert gains == [0, 0, 1, 1, 1]


def relu_network():
    """Its layers' names are not in their order."""
    rng = np.random.default_rng(0)
    sizes = {"z": (6, 8), "a": (8, 5), "m": (5, 3)}
    params = {name: {"w": rng.normal(size=size), "b": rng.normal(size=size[1])} for name, size in sizes.items()}
    inputs, labels = rng.normal(size=(32, 6)), rng.integers(3, size=32)

    def loss(p):
        x = jax.nn.relu(jnp.tanh(inputs @ p["z"]["w"] + p["z"]["b"]) @ p["a"]["w"] + p["a"]["b"])
        return -jax.nn.log_softmax(x @ p["m"]["w"] + p["m"]["b"])[np.arange(32), labels].mean()

    return jax.tree.map(jnp.float32, params), loss


def test_the_rescaling_leaves_the_function_as_it_is():
    params, loss = relu_network()
    exponents = rescaling(tree.ravel(params), tree.ravel(jax.grad(loss)(params)), params)
    unflatten = tree.unflattener(tree.stack([params]))
    assert jax.tree.map(lambda x: np.unique(x).item(), unflatten(exponents)) == {
        "a": {"w": 1, "b": 1},
        "m": {"w": -1, "b": 0},
        "z": {"w": 0, "b": 0},
    }
    assert float(loss(unflatten(tree.ravel(params) * 20**exponents))) == pytest.approx(float(loss(params)), rel=1e-5)


@pytest.mark.slow
def test_adaptive_finds_the_rescaling_against_a_rule_that_only_reads_the_loss():
    params, loss = relu_network()
    rows = jax.tree.map(lambda x: 1e-3 * jax.random.normal(KEY, (5, *x.shape)), params)

    def after(update):
        return loss(jax.tree.map(jnp.add, params, update))

    def server(rows):
        kept = jnp.abs(jax.vmap(after)(rows) / loss(params) - 1) < 0.01
        return Aggregate(tree.weighted_sum(rows, kept / kept.sum()))

    given = dict(malicious=np.arange(5) == 0, defence=server, attacker_loss=after, global_params=params, key=KEY)
    assert after(server(attacks.adaptive(rows, **given).updates).update) > 2 * loss(params)


def test_rop_is_the_authors_formula():
    last, std = np.float32(np.linspace(-1, 2, 200)), UPDATES[~MALICIOUS].std(axis=0, ddof=1)
    reference = 0.9 * last + 0.1 * MEAN
    sideways = np.ones(200) - reference * reference.sum() / (reference @ reference)
    direction = (sideways / np.linalg.norm(sideways) - reference / np.linalg.norm(reference)) / 2**0.5
    options = dict(previous_update=2 * last, server_lr=2.0, z=0.5, angle=135, relocation=0.25)
    want = 0.25 * last + 0.75 * MEAN + 0.5 * np.linalg.norm(std) * direction
    np.testing.assert_allclose(JIT.send(attacks.rop, UPDATES, MALICIOUS, **options)[1], want, atol=1e-4)


def test_the_backdoors_loss_is_that_of_the_poisoned_examples_alone():
    run = tiny.Run(model={"name": "mlp", "hidden": []}, attack={"name": "badnets", "target_label": 2, "then": "evade"})
    task, poisoner, model = run.federation.task, Poisoner.of(run.federation.setup), run.federation.first_state().model
    cohort = jax.tree.map(lambda x: x[0], run.planner.plan([1]).cohort)
    first = cohort.attacker_examples.reshape(8, 32)[:, :9].ravel()
    logits = task.forward(model)(task.examples(first)[0].at[:, -4:, -4:].set(1))
    got = poisoned_loss(task, poisoner, cohort)(model)
    np.testing.assert_allclose(got, -jax.nn.log_softmax(logits)[:, 2].mean(), rtol=1e-5)


@fljax.aggregator(flat=True, host=True, version=1)
def nearest_on_host(updates):
    distances = np.linalg.norm(updates - np.median(updates, axis=0), axis=1)
    return updates[np.argsort(distances)[:6]].mean(axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "task"),
    [
        ("meamed", {}),
        (nearest_on_host, {}),
        ("foolsgold", {"dataset": "landsat", "trigger": "feature_trigger", "lr": 0.3}),
        ({"name": "median", "pre": "bucketing"}, {"dataset": "landsat", "trigger": "feature_trigger", "lr": 0.3}),
    ],
    ids=["coordinates", "host", "stateful", "random"],
)
def test_a_backdoor_gets_through_at_little_cost(rule, task, tmp_path):
    attack = {"name": task.get("trigger", "badnets"), "then": "evade"}
    study = FASHION | {"dataset": task.get("dataset", "fashion_mnist_small"), "aggregator": rule}
    study["clients"] = study["clients"] | {"lr": task.get("lr", 0.1)}
    clean, attacked = fljax.run(study | {"matrix": {"attack": ["none", attack]}}, tmp_path).cells.itertuples()
    assert attacked.asr > 0.9 > 0.2 > attacked.asr_unattacked
    assert attacked.accuracy > clean.accuracy - 0.05
