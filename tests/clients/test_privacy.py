"""Differential privacy: the ε that is reported, the noise that is really added, and what is refused."""

import functools
import runpy
from pathlib import Path

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fljax
from fljax.engine.planning.accounting import Ledger, epsilon_of
from fljax.engine.planning.draws import Draws
from fljax.engine.privacy import clipped_sum
from fljax.study.study import load_study
from tests import kinds, tiny
from tests.clients.test_own_components import first_updates, refused
from tests.engine.test_round import batches_of, one_round, summed_gradient


def by_library(noise, chance, releases):
    event = dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.pld.PLDAccountant().compose(event, releases).get_epsilon(1e-5)


def cell_of(level, clients=None, **changes):
    privacy = {"level": level} | {key: changes.pop(key) for key in ("noise", "epsilon") if key in changes}
    return load_study(tiny.study(privacy=privacy, clients=clients or {}, **changes)).cells[0].settings


def spent(settings):
    ledger = Ledger(settings, tiny.dataset())
    return ledger.epsilons([settings.rounds], ledger.noise())[0]


def test_known_answers():
    assert spent(cell_of("client", {"per_round": 2}, noise=2, rounds=20)) == pytest.approx(2.80, abs=0.005)
    assert epsilon_of(1.1, 0.01, 1000, 1e-5) == pytest.approx(by_library(1.1, 0.01, 1000), rel=1e-6)
    assert spent(cell_of("local", noise=0)) == np.inf


def test_local_privacy_counts_the_client_who_took_part_most_often():
    settings = cell_of("local", noise=3, rounds=10)
    draws = Draws(settings, tiny.dataset())
    most = np.bincount(np.concatenate([draws.answering(round).clients for round in range(1, 11)])).max()
    assert most < 10 and spent(settings) == pytest.approx(by_library(3, 1, int(most)), rel=1e-3)


@pytest.mark.slow
def test_example_privacy_counts_the_client_who_is_worst_off():
    settings, steps = cell_of("example", {"stragglers": 0.5}, noise=2, rounds=6), np.zeros(8, int)
    draws = Draws(settings, tiny.dataset())
    for answering in map(draws.answering, range(1, 7)):
        steps[answering.clients] += answering.steps
    each = [
        by_library(2, min(16 / size, 1), int(count)) for size, count in zip(draws.sizes, steps, strict=True) if count
    ]
    assert spent(settings) == pytest.approx(max(each), rel=1e-3)


@pytest.mark.parametrize("level", ["local", *(pytest.param(x, marks=pytest.mark.slow) for x in ("client", "example"))])
def test_a_budget_is_met_and_used(level):
    assert 2.99 < spent(cell_of(level, epsilon=3, rounds=10)) <= 3


def test_clients_and_examples_are_really_poisson_sampled():
    draws = Draws(cell_of("client", {"per_round": 2}, noise=1), tiny.dataset())
    sizes = [len(draws.answering(round).clients) for round in range(1, 1001)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((2, 8 * 0.25 * 0.75), rel=0.12)
    draws = Draws(cell_of("example", {"steps": 1000}, noise=1), tiny.dataset())
    batches, size = batches_of(draws.orders(1, False, False)[0]), draws.sizes[draws.answering(1).clients[0]]
    sizes = list(map(len, batches))
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((16, 16 * (1 - 16 / size)), rel=0.12)
    assert all(len(set(batch)) == len(batch) for batch in batches)


def clipped(rows, bound):
    return rows * np.minimum(1, bound / np.linalg.norm(rows, axis=-1, keepdims=True))


def test_the_server_clips_every_update_and_divides_by_the_expected_cohort(tmp_path):
    attack = {"attack": {"name": "sign_flip", "scale": 50}, "rounds": 12, "clients": {"per_round": 2}}
    run, sizes = tiny.Run(privacy={"level": "client", "noise": 0, "clip": 0.1}, **attack), set()
    while run.lockstep.running:
        _, _, change, record = one_round(run)
        rows = run.sent[-1][np.array(record["clients"]) >= 0]
        np.testing.assert_allclose(change, clipped(rows, 0.1).sum(axis=0) / 2, atol=1e-7)
        sizes.add(len(rows))
    assert len(run.history) == 12 and {0, 1, 3} <= sizes and not any(record["invalid_rows"] for record in run.history)


def test_honest_clients_clip_their_updates_and_the_rule_learns_no_sizes():
    run = tiny.Run(privacy={"level": "local", "noise": 0, "clip": 0.01}, attack={"name": "sign_flip", "scale": 1})
    run.round()
    plain, malicious = first_updates(), np.array(run.history[0]["malicious"])[:, None]
    np.testing.assert_allclose(run.sent[0], np.where(malicious, -plain, clipped(plain, 0.01)), atol=1e-7)
    assert run.history[0]["weights"] == [0.2] * 5


def test_a_private_step_clips_each_examples_gradient():
    clients = {"steps": 1, "weight_decay": 0, "lr": 1.0}
    run = tiny.Run(privacy={"level": "example", "noise": 0, "clip": 6.0}, clients=clients, lanes=2)
    before, jobs, _, record = one_round(run)
    data, params = tiny.dataset(), run.net.params.unflatten_on_host(before)
    for client, [batch], sent in zip(record["clients"], map(batches_of, jobs), run.sent[0], strict=True):
        images, labels = (data.x_train[batch] / np.float32(255) - data.mean) / data.std, np.eye(4)[data.y_train[batch]]
        each = np.array(
            [fljax.tree.ravel(summed_gradient(params, x[None], y[None])) for x, y in zip(images, labels, strict=True)]
        )
        np.testing.assert_allclose(
            -sent, clipped(each, 6).sum(axis=0) / min(16, run.population.sizes[client]), atol=1e-5
        )


def test_outer_products_are_not_formed_and_give_the_same_sum():
    params = {"tied": jnp.eye(4) + 0.1, "kernel": jnp.ones((4, 3)) * jnp.arange(3), "bias": jnp.zeros(3)}
    gradient = functools.partial(
        jax.grad(lambda p, x: jnp.sin(x[None] @ p["tied"] @ p["tied"] @ p["kernel"] + p["bias"]).sum()), params
    )
    rows = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
    each = np.array([fljax.tree.ravel(gradient(row)) for row in rows[:6]])
    bound = np.median(np.linalg.norm(each, axis=1))
    summed = jax.jit(lambda rows: clipped_sum(gradient, (rows,), jnp.arange(7) < 6, bound))
    np.testing.assert_allclose(fljax.tree.ravel(summed(rows)), clipped(each, bound).sum(axis=0), rtol=1e-4, atol=1e-5)
    assert "7x4x4" in (program := summed.lower(rows).as_text()) and "7x4x3" not in program


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "text", "next token"])
def test_without_clipping_and_noise_a_private_step_on_all_examples_is_the_plain_one(tmp_path, kind):
    clients = {"total": 8, "per_round": 8, "batch_size": 64, "steps": 1}
    if kind == "images":
        study = tiny.study(model="cnn2", clients=clients, partition="iid", execution={"lanes": 2, "conv": "grouped"})
    else:
        study = kinds.study(tmp_path, kind, clients=clients, partition="iid")
    steps = []
    for privacy in (None, {"level": "example", "noise": 0, "clip": 1e6}):
        federation = fljax.federation(study, privacy=privacy)
        state, _ = jax.lax.scan(federation.round, federation.init(), federation.plans(1, 1))
        steps.append(state.model - federation.first_model)
    # A private step weighs rows alike, and a plain one tokens.
    tolerance = 0.3 if kind == "next token" else 1e-3
    assert np.linalg.norm(steps[0] - steps[1]) < tolerance * np.linalg.norm(steps[0])


@pytest.mark.parametrize(("level", "deviation"), [("client", 6 / 5), ("local", 6), ("example", 6 * 0.5 * 2**0.5 / 16)])
def test_the_noise_has_the_stated_deviation_and_never_repeats(level, deviation):
    clients, clip = {"steps": 2, "lr": 0.5, "momentum": 0, "weight_decay": 0}, 1e-6
    draws = []
    for seed in (1, 2):
        run = tiny.Run(
            privacy={"level": level, "noise": 6 / clip, "clip": clip}, clients=clients, seed=seed, partition="iid"
        )
        changes = [one_round(run)[2] for _ in range(2)]
        draws += changes if level == "client" else [row for rows in run.sent for row in rows]
    np.testing.assert_allclose(np.std(draws, axis=1), deviation, rtol=0.02)
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03


@pytest.mark.slow
def test_the_columns_and_every_table_show_the_epsilon(tmp_path, fljax_cli):
    levels = [None, {"level": "local", "noise": 30, "clip": 0.01}]
    results = fljax.run(tiny.study(matrix={"privacy": levels}, clients={"per_round": 8}), tmp_path / "out")
    want = [by_library(30, 1, rounds) for rounds in (2, 3)]
    assert results.rounds["epsilon"].dropna().tolist() == pytest.approx(want, rel=1e-3)
    assert results.cells["epsilon"].isna().tolist() == [True, False] and results.cells["privacy"][0] == "none"
    assert repr(results).count("ε = 0.19 at δ = 1e-05") == 1
    assert all("ε = 0.19" in path.read_text() for path in results.report().parent.glob("tables/*.md"))
    (tmp_path / "cells.csv").write_text(fljax_cli("export", tmp_path / "out").stdout)
    fljax_cli("import", tmp_path / "cells.csv", "--out", tmp_path / "back")
    assert fljax.load(tmp_path / "back").cells["epsilon"][1] == results.cells["epsilon"][1]


@pytest.mark.parametrize(
    ("level", "changes", "message"),
    [
        ("client", {"aggregator": "median"}, "sized for a plain mean.*level `local`"),
        ("client", {"aggregator": {"name": "fedavg", "pre": ["nnm"]}}, "sized for a plain mean"),
        ("client", {"attackers": {"sampling": "fixed"}}, "takes each client independently"),
        ("client", {"clients": {"sampler": "cyclic"}}, "takes each client independently"),
        ("client", {"clients": {"algorithm": "scaffold"}}, "before the noise"),
        ("local", {"clients": {"algorithm": "fednova"}}, "tells its size"),
        ("local", {"model": tiny.Normed}, "batch-norm statistics"),
        ("example", {"model": tiny.Normed, "server": {"buffers": "joint"}}, "batch-norm statistics"),
        ("example", {"aggregator": "fedpareto"}, "asks each client for its accuracy"),
        ("example", {"clients": {"algorithm": lambda gradient, *, loss: gradient}}, "outside the clipped gradient"),
        ("local", {"start_from": {"rounds": 2}}, "has seen this data"),
        ("local", {"tune": {"clients.lr": [0.1, 1]}}, "tuning chooses"),
        ("local", {"attack": "ipm", "attackers": {"data": "copied"}}, "hold copies"),
        ("local", {"privacy": {"level": "local"}}, "either noise or epsilon"),
        ("local", {"privacy": {"noise": 1}}, "needs a level"),
        ("none", {"clients": {"algorithm": "dp_sgd"}}, r"Set privacy: \{level: example"),
        ("none", {"clients": {"optimizer": "DP-SGD"}}, r"Set privacy: \{level: example"),
        ("none", {"aggregator": "dp_fedavg"}, r"Set privacy: \{level: client"),
        ("none", {"dp_sgd": True}, r"Set privacy: \{level: example"),
        ("none", {"clients": {"compression": "top_k"}}, r"Set clients: \{send"),
    ],
)
def test_no_epsilon_is_given_that_would_not_hold(level, changes, message):
    refused(message, **{"privacy": {"level": level, "noise": 1}, **changes})


def test_a_stored_model_of_the_same_data_is_no_private_start(tmp_path):
    [cell] = fljax.run(tiny.study(), tmp_path).cells["cell"]
    refused("has seen this data", privacy={"level": "local", "noise": 1}, start_from=str(tmp_path / "cells" / cell))


@pytest.mark.slow
def test_an_audit_stays_below_the_reported_epsilon_until_the_noise_is_cut():
    reported, bounds = runpy.run_path(str(Path(__file__).parents[2] / "scripts/audit_privacy.py"))["audit"](1000)
    assert bounds[2.0] < reported < bounds[0.2]
