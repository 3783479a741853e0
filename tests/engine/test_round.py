"""The vmapped round against a loop over clients, written here without any of the engine's programs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fljax
from fljax.models import as_model
from fljax.runner.lockstep import Lockstep, Trajectory
from tests import tiny


def mlp(params, images):
    layers = [params["dense"][number] for number in "012"]
    x = images.reshape(len(images), -1)
    for layer in layers[:-1]:
        x = jnp.maximum(x @ layer["kernel"] + layer["bias"], 0)
    return x @ layers[-1]["kernel"] + layers[-1]["bias"]


@jax.jit
@jax.grad
def summed_gradient(params, images, one_hot):
    return -jnp.sum(one_hot * jax.nn.log_softmax(mlp(params, images)))


def plain_client(net, start, batches, *, lr=0.05, momentum=0.9, decay=5e-4, mu=0.0, correction=0.0, poison=False):
    data = tiny.dataset()
    theta, velocity = start.copy(), 0
    for batch in batches:
        images, labels = data.x_train[batch] / np.float32(255), data.y_train[batch].copy()
        if poison:
            count = max(1, 3 * len(batch) // 10)
            images[:count, -4:, -4:], labels[:count] = 1, 0
        padding = 16 - len(batch)  # rows of zero weight, only so that one shape is compiled
        images = np.pad((images - data.mean) / data.std, [(0, padding), (0, 0), (0, 0), (0, 0)])
        one_hot = np.pad(np.eye(4, dtype=np.float32)[labels], [(0, padding), (0, 0)])
        gradient = net.params.ravel_on_host(summed_gradient(net.params.unflatten_on_host(theta), images, one_hot))
        velocity = momentum * velocity + gradient / len(batch) + decay * theta + mu * (theta - start) + correction
        theta = (theta - lr * velocity).astype(np.float32)
    return theta - start


def batches_of(job):
    return [order[: order[-3]] for order in job]


def one_round(simulation):
    """The model before, each job's orders, the model's change, and the record."""
    before, plan = simulation.state.model, simulation.planner.plan([len(simulation.history) + 1])
    [table] = plan.timetables
    jobs = [table.orders[table.order[table.job == job]] for job in np.unique(table.job[table.job >= 0])]
    simulation.round()
    return before, jobs, simulation.state.model - before, simulation.history[-1]


def sizes(simulation, record):
    return [len(simulation.population.train[client]) for client in record["clients"]]


@pytest.mark.optimised
@pytest.mark.parametrize("loop", ["device", "host"])
@pytest.mark.parametrize(("lanes", "devices"), [(1, 1), (2, 2), (3, 1), (5, 1), (4, 2)])
def test_a_round_equals_a_plain_loop(lanes, devices, loop):
    simulation = tiny.Run(
        lanes,
        devices,
        loop,
        clients={"epochs": 2},
        partition={"alpha": 0.3},
        attack={"name": "badnets", "then": {"name": "sign_flip", "scale": 2}},
        server={"lr": 0.5},
    )
    for _ in range(2):  # momentum must not survive into the second round
        before, jobs, change, record = one_round(simulation)
        assert len({len(job) for job in jobs}) > 1
        assert sum(record["malicious"]) == 1
        updates = []
        for job, client, bad in zip(jobs, record["clients"], record["malicious"], strict=True):
            own = simulation.population.train[client]
            assert sorted(np.concatenate(batches_of(job))) == sorted([*own, *own])
            updates.append((-2 if bad else 1) * plain_client(simulation.net, before, batches_of(job), poison=bad))
        np.testing.assert_allclose(change, 0.5 * np.average(updates, 0, sizes(simulation, record)), atol=2e-6)


class Tempered(nnx.Module):
    """It has statistics, and a parameter without axes."""

    def __init__(self, *, num_classes, rngs):
        self.norm, self.out = nnx.BatchNorm(64, rngs=rngs), nnx.Linear(64, num_classes, rngs=rngs)
        self.temperature = nnx.Param(jnp.float32(2))

    def __call__(self, x):
        return self.out(self.norm(x.reshape(len(x), -1))) / self.temperature[...]


class Convolving(nnx.Module):
    """It has statistics and dropout too, which are each client's own."""

    def __init__(self, *, num_classes, rngs):
        self.conv, self.norm = nnx.Conv(1, 3, (3, 3), 2, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.drop, self.out = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(48, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(jnp.tanh(self.norm(self.conv(x)))).reshape(len(x), -1))


CONVOLVING = as_model(Convolving)


@pytest.mark.parametrize(
    ("lanes", "devices", "loop"),
    [(7, 1, "device"), (4, 2, "host"), pytest.param(2, 2, "device", marks=pytest.mark.slow)],
)
def test_cells_of_every_kind_share_lanes_and_agree_with_single_ones(lanes, devices, loop):
    cells = [
        {"clients": {"lr": 1e30}},
        {"clients": {"algorithm": "scaffold", "epochs": 2}, "attack": "neurotoxin"},
        {"clients": {"algorithm": "scaffold", "epochs": 2, "lr": 0.01}, "attack": "neurotoxin", "seed": 2},
        {"clients": {"algorithm": {"name": "fedprox", "mu": 2.0}}, "attack": {"name": "badnets", "patch_value": 0.2}},
        {"aggregator": "fltrust", "server": {"root_batch_size": 8}, "attack": "label_flip", "rounds": 2},
    ]
    model = as_model(Tempered)
    cells = [{"model": model, "partition": {"alpha": 0.3}, **cell} for cell in cells]
    federations, shared = tiny.federations(*cells, lanes=lanes, devices=devices, loop=loop)
    trajectories = [Trajectory(federation, federation.structure.rounds) for federation in federations]
    lockstep = Lockstep(shared, trajectories)
    assert len(list(lockstep.rounds())) == 3
    assert trajectories[0].divergence
    for trajectory, cell in zip(trajectories[1:], cells[1:], strict=True):
        alone = tiny.simulate(**cell)
        np.testing.assert_allclose(lockstep.state_of(trajectory).model, alone.state.model, atol=1e-5)
        assert [record["clients"] for record in trajectory.history] == [record["clients"] for record in alone.history]


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("lanes", "devices", "loop", "sharing"),
    [(2, 2, "host", 1), (10, 1, "device", 5), (4, 2, "device", 2), (5, 1, "host", 5)],
)
def test_single_steps_on_shared_weights_equal_those_on_a_lane_each(lanes, devices, loop, sharing):
    cells = [
        {"clients": {"algorithm": "client_momentum"}, "attack": {"name": "badnets", "then": "pgd"}},
        {"clients": {"algorithm": "scaffold", "epochs": 0.01}, "attack": "neurotoxin", "seed": 2, "rounds": 2},
    ]
    longer = {"clients": {"epochs": 2}}  # beside this cell, the others take the ordinary loop

    def models(cells, sharing, **layout):
        federations, shared = tiny.federations(*({"model": CONVOLVING, **cell} for cell in cells), **layout)
        lockstep = Lockstep(shared, trajectories := [Trajectory(own, own.structure.rounds) for own in federations])
        assert [table.sharing for table in lockstep.next_training()[2]] == [sharing]
        list(lockstep.rounds())
        return [lockstep.state_of(trajectory).model for trajectory in trajectories[:2]]

    got = models(cells, sharing, lanes=lanes, devices=devices, loop=loop)
    np.testing.assert_allclose(got, models([*cells, longer], 0), atol=1e-5)


def test_the_root_update_is_trained_like_a_clients():
    @fljax.aggregator(flat=True)
    def root_only(updates, *, root_update):
        return root_update

    simulation = tiny.Run(aggregator=root_only, server={"root_epochs": 1})
    before, jobs, change, _ = one_round(simulation)
    assert sorted(np.concatenate(batches_of(jobs[-1]))) == sorted(simulation.population.root)
    np.testing.assert_allclose(change, plain_client(simulation.net, before, batches_of(jobs[-1])), atol=1e-6)


def test_fedprox_and_a_schedule():
    clients = {"algorithm": {"name": "fedprox", "mu": 2.0}, "schedule": {"name": "exponential", "decay": 0.5}}
    simulation = tiny.Run(clients=clients)
    for lr in (0.05, 0.025):
        before, jobs, change, record = one_round(simulation)
        updates = [plain_client(simulation.net, before, batches_of(job), mu=2.0, lr=lr) for job in jobs]
        np.testing.assert_allclose(change, np.average(updates, 0, sizes(simulation, record)), atol=1e-6)


def test_scaffold():
    simulation = tiny.Run(clients={"algorithm": "scaffold", "momentum": 0.0})
    variates, server = np.zeros((8, simulation.net.params.size)), 0
    for _ in range(3):
        before, jobs, change, record = one_round(simulation)
        updates, old = [], variates.copy()
        for job, client in zip(jobs, record["clients"], strict=True):
            correction = server - variates[client]
            updates.append(plain_client(simulation.net, before, batches_of(job), momentum=0, correction=correction))
            variates[client] += -server - updates[-1] / (len(job) * 0.05)
        server = server + (variates - old).sum(axis=0) / 8
        np.testing.assert_allclose(change, np.average(updates, 0, sizes(simulation, record)), atol=1e-6)


def test_fednova():
    simulation = tiny.Run(clients={"algorithm": "fednova"}, partition={"alpha": 0.3})
    before, jobs, change, record = one_round(simulation)
    a = np.array([sum((1 - 0.9**k) / 0.1 for k in range(1, len(job) + 1)) for job in jobs])
    updates = np.array([plain_client(simulation.net, before, batches_of(job)) for job in jobs])
    counts = sizes(simulation, record)
    np.testing.assert_allclose(
        change, np.average(a, 0, counts) * np.average(updates / a[:, None], 0, counts), atol=1e-6
    )


def test_client_momentum():
    simulation = tiny.Run(clients={"algorithm": {"name": "client_momentum", "beta": 0.6}})
    momenta = np.zeros((8, simulation.net.params.size))
    for _ in range(3):
        before, jobs, change, record = one_round(simulation)
        for job, client in zip(jobs, record["clients"], strict=True):
            [batch] = batches_of(job)
            momenta[client] = 0.6 * momenta[client] - 0.4 * plain_client(simulation.net, before, [batch], lr=1)
        want = -0.05 * np.average(momenta[record["clients"]], 0, sizes(simulation, record))
        np.testing.assert_allclose(change, want, atol=1e-6)


def test_metrics_and_evidence_equal_plain_ones():
    seen = {}

    def keep(name, evidence):
        seen[name] = jax.tree.map(np.asarray, evidence)

    @fljax.aggregator(flat=True)
    def spy(updates, *, evidence, reported_evidence):
        jax.debug.callback(lambda a, b: (keep("submitted", a), keep("reported", b)), evidence, reported_evidence)
        return updates.mean(axis=0)

    simulation = tiny.Run(2, 2, aggregator=spy, attack="sign_flip", rounds=1)
    sent = simulation.sent
    before, _, change, record = one_round(simulation)
    data, population = tiny.dataset(), simulation.population

    def probs(model, images):
        params = simulation.net.params.unflatten_on_host(model)
        everything = np.resize((images / np.float32(255) - data.mean) / data.std, (80, 8, 8, 1))
        return np.asarray(jax.nn.softmax(jax.jit(mlp)(params, everything)))[: len(images)]

    def accuracy(model, positions):
        return np.mean(probs(model, data.x_train[positions]).argmax(1) == data.y_train[positions])

    test = probs(before + change, data.x_test)
    assert record["accuracy"] == pytest.approx(np.mean(test.argmax(1) == data.y_test))
    assert record["loss"] == pytest.approx(-np.log(test[np.arange(80), data.y_test]).mean(), rel=1e-4)
    worst = min(accuracy(before + change, own) for own in population.held_out)
    assert record["worst_client_accuracy"] == pytest.approx(worst, abs=1e-6)
    assert "asr" not in record
    final = simulation.trajectory.final
    np.testing.assert_allclose(
        final["client_accuracy"], [accuracy(before + change, own) for own in population.held_out]
    )
    np.testing.assert_allclose(final["recall"], [np.mean(test.argmax(1)[data.y_test == c] == c) for c in range(4)])
    for row, (client, bad) in enumerate(zip(record["clients"], record["malicious"], strict=True)):
        for name, model in ("submitted", before + sent[0][row]), ("reported", before + (-1) ** bad * sent[0][row]):
            np.testing.assert_allclose(
                seen[name].anchor_probs[row], probs(model, data.x_train[population.anchor]), atol=1e-5
            )
            assert seen[name].local_accuracy[row] == pytest.approx(accuracy(model, population.held_out[client]))


@pytest.mark.parametrize("rule", ["krum", "fedpareto_verified", "fltrust", {"name": "foolsgold", "pre": ["arc"]}])
def test_the_defence_that_an_attack_probes_is_the_servers(rule):
    @fljax.attack(flat=True, init=lambda updates: updates[0])
    def predicts(updates, *, malicious, defence, state):
        rows = jnp.where(malicious[:, None], -3 * updates, updates)
        defence(100 * rows)  # a probe must leave no trace
        return fljax.Attacked(rows, defence(rows).update)

    simulation = tiny.Run(aggregator=rule, attack=predicts)
    for _ in range(2):
        change = one_round(simulation)[2]
        np.testing.assert_allclose(simulation.state.stages["attack"][0], change, atol=1e-6)


def test_nothing_recompiles_for_another_round_seed_rule_or_attack(tmp_path):
    chex.clear_trace_counter()
    training = chex.assert_max_traces(lambda x: x, n=1)

    class Counted(nnx.Module):
        def __init__(self, *, num_classes, rngs):
            self.out = nnx.Linear(64, num_classes, rngs=rngs)

        def __call__(self, x, train):
            return self.out((training(x) if train else x).reshape(len(x), -1))

    @fljax.aggregator(init=lambda: 0.0)
    @chex.assert_max_traces(n=1)
    def counting(updates, *, state):
        return fljax.Aggregate(jax.tree.map(lambda leaf: leaf.mean(axis=0), updates), None, state + jnp.float32(1))

    matrix = {"seed": [1, 2], "aggregator": [counting, "fltrust"], "attack": ["none", "sign_flip", "badnets"]}
    study = tiny.study(model=Counted, matrix=matrix, attackers={"sampling": "random"}, version=1)
    assert set(fljax.run(study, tmp_path).cells["status"]) == {"done"}


def test_a_later_round_compiles_nothing(caplog):
    simulation = tiny.Run(
        2, 2, aggregator="fedpareto", attack="neurotoxin", attackers={"sampling": "random"}, rounds=6,
        clients={"algorithm": "scaffold"}, server={"optimizer": "fedadam"},
    )  # fmt: skip
    for _ in range(2):
        simulation.round()
    with jax.log_compiles():
        for _ in range(4):
            simulation.round()
    assert not [record.message[:80] for record in caplog.records if "Compiling" in record.message]
