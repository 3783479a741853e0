"""A user's partition, sampler, client algorithm, client transform, metric, schedule and server optimiser."""

import io
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import fljax
from fljax.check import check
from fljax.engine.checkpoint import to_arrays
from fljax.engine.planning.population import Population
from fljax.example_metrics import balanced_accuracy
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.checks import check_study
from fljax.study.entries import KINDS
from fljax.study.study import load_study
from tests import tiny
from tests.runner.test_recovery import interrupt_in_round


def refused(message, **changes):
    with pytest.raises(fljax.InputError, match=message):
        check_study(load_study(tiny.study(**changes)), load=True, rehearse_users=True)


def first_updates(**changes):
    run = tiny.Run(**changes)
    run.round()
    return run.sent[0]


def test_a_partition_decides_who_holds_what():
    def by_label(labels, *, num_clients, rng):
        return 2 * labels + rng.integers(2, size=len(labels))

    mix = tiny.Run(partition=by_label).population.class_mix(tiny.dataset())
    assert np.array_equal(mix > 0, np.repeat(np.eye(4, dtype=bool), 2, axis=0))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda labels: labels[1:], r"an array of shape \(375,\)"),
        (lambda labels: labels / 1, "not whole numbers"),
        (lambda labels: labels - 1, "client -1, where clients run from 0 to 7"),
        (lambda labels: np.random.default_rng().integers(8, size=len(labels)), "another answer each time"),
        (lambda labels: labels[1000], "IndexError"),
    ],
)
def test_what_is_no_partition_is_refused(fn, message):
    refused(message, partition=fn)


LISTS = [np.arange(0, 100), np.arange(100, 150), np.arange(400, 440)]
NO_SERVER = {"dataset": tiny.dataset(), "server": {"root_size": 0, "anchor_size": 0}}


def test_a_list_of_indices_is_the_clients_and_names_the_cell():
    [cell], [again], [other] = (
        load_study(NO_SERVER, {"partition": lists}).cells for lists in (LISTS, [x.tolist() for x in LISTS], LISTS[::-1])
    )
    assert cell.id == again.id != other.id
    population = Population.draw(cell.settings, tiny.dataset())
    held = [sorted([*train, *held_out]) for train, held_out in zip(population.train, population.held_out, strict=True)]
    assert held == [indices.tolist() for indices in LISTS]
    assert len(load_study(NO_SERVER | {"matrix": {"partition": [LISTS, LISTS[:2], "iid"]}}).cells) == 3


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[0, 1], [1, 2]], "example 1 is listed twice"),
        ([[0, 1], [2, 440]], "client 1 lists example 440"),
        ([[0, 1], []], "client 1 needs a list"),
        ([[0, 1], [2, 3]], "lists 2 clients, but clients.total is 8"),
    ],
)
def test_lists_that_are_no_partition_are_refused(lists, message):
    refused(message, partition=lists)


def test_a_sampler_chooses_among_all_clients_and_attackers_are_whoever_it_takes():
    def largest(*, round, per_round, num_samples):
        return np.roll(np.argsort(num_samples)[-per_round:], round)

    run = tiny.Run(clients={"sampler": largest}, attack="sign_flip")
    cohort = run.planner.plan([2]).cohort
    assert cohort.clients[0].tolist() == largest(round=2, per_round=5, num_samples=run.population.sizes).tolist()
    assert cohort.malicious[0].tolist() == np.isin(cohort.clients[0], run.population.malicious).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": {"sampler": lambda *, round: np.arange(5) * (round < 3)}}, "a client twice in round 3"),
        ({"clients": {"sampler": lambda: [0, 1]}}, "must give the 5 clients of round 1"),
        ({"clients": {"sampler": "cyclic"}, "attackers": {"sampling": "fixed"}}, "chooses the attackers too"),
        ({"clients": {"schedule": lambda count: 1 - count}}, "gives -1.0 in round 3"),
        ({"clients": {"send": [lambda update: 0.0]}}, "must return the shapes it is given"),
        ({"clients": {"algorithm": lambda gradient: 0.0}}, "must return the shapes it is given"),
        ({"metrics": [lambda logits, labels: logits.mean()]}, "needs another `name`"),
        ({"metrics": [fljax.metric(lambda logits, labels: labels, name="accuracy")]}, "needs another `name`"),
        ({"metrics": [fljax.metric(lambda logits, labels: logits, name="wide")]}, "a value for each example"),
        ({"metrics": ["brier", "brier"]}, "listed twice"),
        ({"tune": {"by": "breir", "clients.lr": [0.1, 1]}}, "Did you mean 'brier'"),
        ({"tune": {"by": "brier"}}, "nothing to tune"),
    ],
)
def test_components_that_cannot_work_are_refused_before_training(changes, message):
    refused(message, **changes)


def test_a_users_loss_and_gradient_give_fedprox():
    def pulled(loss, *, params, global_params, mu):
        return loss + mu / 2 * optax.tree.norm(optax.tree.sub(params, global_params), squared=True)

    @fljax.client_algorithm(loss=pulled)
    def by_loss(gradient, *, mu: float = 2.0):
        return gradient

    @fljax.client_algorithm
    def by_second_pass(gradient, *, params, global_params, loss):
        return optax.tree.add_scale(jax.grad(loss)(params), 2.0, optax.tree.sub(params, global_params))

    want = first_updates(clients={"algorithm": {"name": "fedprox", "mu": 2.0}})
    assert np.abs(want - first_updates()).max() > 1e-3
    for algorithm, loop in ((by_loss, "host"), (by_second_pass, "device")):
        np.testing.assert_allclose(first_updates(clients={"algorithm": algorithm}, loop=loop), want, atol=1e-6)


def count(update, *, state):
    return update, state + 1


def total(aggregate, *, server_state, valid):
    return optax.tree.zeros_like(aggregate), server_state + valid.sum()


@fljax.client_algorithm(init=lambda: 10, send=count, init_server=lambda: 0, serve=total, version=1)
def counting(gradient):
    return gradient


@fljax.client_transform(flat=True, init=lambda update: jnp.zeros_like(update), version=1)
def one_late(update, *, state):
    return state, update


@fljax.pre_aggregator(flat=True, init=lambda updates, num_clients: jnp.zeros(num_clients), version=1)
def growing(updates, *, state, client_ids):
    state = state.at[client_ids].add(1)
    return fljax.Mixed(updates * state[client_ids, None], state=state)


def test_clients_and_the_server_each_keep_their_own_state():
    run = tiny.simulate(clients={"algorithm": counting}, aggregator={"name": "centered_clipping", "pre": [growing]})
    turns = np.bincount(np.ravel([record["clients"] for record in run.history]), minlength=8)
    assert (run.state.clients["algorithm"] - 10).tolist() == run.state.stages["rule"][1].tolist() == turns.tolist()
    assert run.state.stages["algorithm"] == 15
    np.testing.assert_array_equal(run.state.model, run.federation.first_model)


def test_transforms_run_in_order_and_before_the_attack():
    listed = [lambda update: optax.tree.scale(2, update), fljax.client_transform(lambda x: x + 1, flat=True, name="up")]
    run = tiny.Run(clients={"send": listed}, attack={"name": "sign_flip", "scale": 1})
    run.round()
    signs = np.where(run.history[0]["malicious"], -1, 1)[:, None]
    np.testing.assert_allclose(run.sent[0], signs * (2 * first_updates() + 1), atol=1e-6)


def test_a_transforms_key_differs_by_client_round_seed_and_place():
    noise = fljax.client_transform(lambda x, *, key: jax.random.normal(key, x.shape), flat=True, name="noise")
    less = fljax.client_transform(lambda x, *, key: x - jax.random.normal(key, x.shape), flat=True, name="less")
    runs = [tiny.simulate(clients={"send": [noise, less]}, seed=seed, server={"lr": 1e-9}) for seed in (1, 2)]
    assert len(np.unique(np.array([run.sent for run in runs])[..., 0])) == 2 * 3 * 5


def test_every_kind_of_state_resumes_to_the_same_bits(tmp_path, monkeypatch):
    clients = {"algorithm": "scaffold", "send": [one_late], "sampler": "by_size"}
    rule, server = {"name": "fedavg", "pre": [growing]}, {"optimizer": optax.adamw}
    study = tiny.study(clients=clients, aggregator=rule, server=server, rounds=4, metrics=["brier"], version=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_round(patch, 3)
        fljax.run(study, tmp_path / "cut")
    fljax.run(study, tmp_path / "cut")
    assert fljax.run(study, tmp_path / "whole").cells["status"].tolist() == ["done"]
    assert tiny.result_bits(tmp_path / "cut") == tiny.result_bits(tmp_path / "whole")


@pytest.mark.slow
def test_cells_with_and_without_these_parts_share_lanes():
    cells = [
        {"clients": {"send": [one_late]}},
        {"clients": {"algorithm": counting}},
        {"clients": {"algorithm": "fedprox"}},
    ]
    cells += [{"clients": {"send": [one_late]}, "seed": 2}]
    federations, lanes = tiny.federations(*cells, lanes=3)
    together = Lockstep(lanes, trajectories := [Trajectory(federation, 3) for federation in federations])
    list(together.rounds())
    for cell, trajectory in zip(cells, trajectories, strict=True):
        for name, alone in to_arrays(tiny.simulate(**cell).state).items():
            np.testing.assert_allclose(to_arrays(together.state_of(trajectory))[name], alone, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"server": {"optimizer": optax.sgd(0.5, momentum=0.9)}}, {"server": {"optimizer": "fedavgm", "lr": 0.5}}),
        ({"server": {"optimizer": optax.sgd}}, {}),
        ({"server": {"optimizer": optax.adam}}, {"server": {"optimizer": optax.adam(0.01)}}),
        (
            {"clients": {"schedule": optax.exponential_decay(1.0, 1, 0.5)}},
            {"clients": {"schedule": {"name": "exponential", "decay": 0.5}}},
        ),
    ],
)
def test_optaxs_optimisers_and_schedules(given, same):
    np.testing.assert_allclose(tiny.simulate(**given).state.model, tiny.simulate(**same).state.model, atol=1e-5)


@fljax.metric(version=1, lower_is_better=True)
def wrong(logits, labels):
    return logits.argmax(-1) != labels


@pytest.mark.parametrize("metric", ["wrong", "brier"])
def test_a_metric_is_a_column_and_tuning_goes_by_it(tmp_path, fljax_cli, metric):
    study = tiny.study(metrics=[wrong, "loss"], tune={"by": metric, "clients.lr": [1e-4, 0.02, 1e-3]}, rounds=2)
    results = fljax.run(study, tmp_path / "out")
    cells, best = results.cells, results.cells[f"val_{metric}"].min()
    np.testing.assert_allclose(cells["val_wrong"], 1 - cells["val_accuracy"], atol=1e-6)
    np.testing.assert_allclose(cells["wrong"], 1 - cells["accuracy"], atol=1e-6)
    assert cells["wrong"].notna().tolist() == cells["chosen"].tolist() == [False, True, False]
    assert results.tuning[f"val_{metric}"].tolist() == [best]
    assert results.rounds["val_loss"].notna().tolist() == [False, True] * 3
    (tmp_path / "cells.csv").write_text(exported := fljax_cli("export", tmp_path / "out").stdout)
    assert fljax_cli("import", tmp_path / "cells.csv", "--out", tmp_path / "back").returncode == 0
    back = fljax.load(tmp_path / "back")
    assert (back.axes, back.cells["val_loss"][0]) == ([], pd.read_csv(io.StringIO(exported))["val_loss"][1])


def test_the_built_in_metrics_agree_with_the_usual_columns():
    listed = ["balanced_accuracy", {"name": "top_k_accuracy", "k": 1}]
    last = tiny.simulate(metrics=listed, rounds=1, clients={"lr": 0.002}).history[-1]
    assert last["top_k_accuracy"] == pytest.approx(last["accuracy"]) and last["accuracy"] < 1
    assert last["val_top_k_accuracy"] == pytest.approx(last["val_accuracy"], abs=1e-6)
    values, labels = jnp.array([1.0, 1, 0, 1, 0]), jnp.array([0, 0, 0, 1, 2])
    by_class = balanced_accuracy.mean(values, labels, jnp.arange(5) < 4, 3)
    assert by_class == pytest.approx((2 / 3 + 1) / 2)


PLUGIN = """
    import jax, numpy as np, optax, fljax

    @fljax.partition
    def striped(labels, *, num_clients):
        return np.arange(len(labels)) % num_clients

    @fljax.sampler
    def in_turn(*, round, num_clients, per_round):
        return (round + np.arange(per_round)) % num_clients

    @fljax.client_algorithm
    def halved(gradient, *, factor: float = 0.5):
        return optax.tree.scale(factor, gradient)

    @fljax.client_transform(flat=True)
    def shaken(update, *, key, std: float = 1e-3):
        return update + std * jax.random.normal(key, update.shape)

    @fljax.metric
    def confidence(logits, labels):
        return jax.nn.softmax(logits).max(-1)

    @fljax.schedule
    def inverse(*, round):
        return 1 / round

    @fljax.server_optimizer(default_lr=0.5)
    def nesterov(*, lr):
        return optax.sgd(lr, 0.9, nesterov=True)

    @fljax.client_optimizer
    def plain(*, lr):
        return optax.sgd(lr)
"""


def test_a_plugin_adds_every_kind(tmp_path, fljax_cli):
    (tmp_path / "mine.py").write_text(textwrap.dedent(PLUGIN))
    clients = {
        "sampler": "in_turn",
        "algorithm": "halved",
        "send": ["shaken"],
        "schedule": "inverse",
        "optimizer": "plain",
    }
    changes = {"partition": "striped", "server": {"optimizer": "nesterov"}, "metrics": ["confidence"]}
    path = tiny.study_file(
        tmp_path, plugins=["mine.py"], clients=clients, matrix={"clients.send.std": [0.0, 0.1]}, **changes
    )
    checked = fljax_cli("check", tmp_path / "mine.py")
    assert checked.returncode == 0
    assert all(name in checked.stdout for name in ("striped", "in_turn", "halved", "shaken", "confidence"))
    results = fljax.run(path, tmp_path / "out")
    assert results.cells["confidence"].nunique() == 2
    assert results.clients.query("round == 2")["client"].tolist() == [2, 3, 4, 5, 6] * 2
    assert fljax_cli("verify", tmp_path / "out", "--replay").returncode == 0


@pytest.mark.parametrize(
    ("component", "property"),
    [
        (fljax.sampler(lambda *, per_round: np.arange(per_round)), "every client"),
        (fljax.partition(lambda labels: np.random.default_rng().integers(3, size=len(labels))), "runs"),
        (fljax.client_transform(lambda x: x / jnp.linalg.norm(x), flat=True), "zero update"),
        (fljax.client_transform(lambda x: x + jax.random.normal(jax.random.key(0), x.shape), flat=True), "fresh noise"),
        (fljax.client_algorithm(lambda gradient: optax.tree.scale(-0.1, gradient)), "learns"),
        (fljax.metric(lambda logits, labels: logits[:, 0] - logits[:, 0].mean()), "by example"),
        (fljax.metric(lambda logits, labels: jnp.log(jax.nn.softmax(logits))[:, 0]), "confident"),
    ],
)
def test_check_finds_the_usual_mistakes(component, property):
    assert [finding.property for finding in check([component]) if finding.outcome == "failed"] == [property]


@pytest.mark.parametrize("key", ["partition", "clients.sampler", "clients.algorithm", "clients.send", "metrics"])
def test_the_built_in_ones_pass_check(key):
    components = [component for component in KINDS[key][0] if component.name != "listed"]
    assert [finding for finding in check(components) if finding.outcome == "failed"] == []
