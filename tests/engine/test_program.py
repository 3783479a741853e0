"""The client program, and what attackers may do to it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fljax
from fljax.engine.local import client
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.study import load_study
from tests import tiny

LOOPS = [
    ("device", 1),
    pytest.param("host", 1, marks=pytest.mark.slow),
    pytest.param("device", 3, marks=pytest.mark.slow),
]


def first_round(**arguments):
    """The updates that are sent, and which are the attackers'."""
    run = tiny.Run(**arguments)
    run.round()
    return run.sent[0], np.array(run.history[0]["malicious"])


def by_optax(run, optimizer):
    """The first client's update, by a plain loop over the batches that the plan gives it."""
    federation, plan = run.federation, run.planner.plan([1])
    task, [timetable] = federation.task, plan.timetables
    buffers, start = task.split(jnp.asarray(federation.first_model))

    @jax.jit
    def step(params, state, positions):
        images, labels = task.examples(positions)
        gradient = jax.grad(lambda params: task.losses(task.logits(params, buffers, images), labels).mean())(params)
        change, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, change), state

    params, state = start, optimizer.init(start)
    for order in timetable.orders[timetable.order[timetable.job == 0]]:
        params, state = step(params, state, order[: order[-3]])
    return fljax.tree.ravel(optax.tree.sub(params, start))


@pytest.mark.parametrize(
    ("given", "reference", "loop"),
    [
        ({"name": "adamw", "eps": 1e-3}, optax.adamw(0.01, eps=1e-3, weight_decay=0.1), "device"),
        pytest.param(
            {"name": "adam", "eps": 1e-3, "b1": 0.5},
            optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01, 0.5, eps=1e-3)),
            "host",
            marks=pytest.mark.slow,
        ),
        *(  # LARS works tensor by tensor, which the host loop's vectors must not hide from it
            pytest.param(optax.lars, optax.chain(optax.add_decayed_weights(0.1), optax.lars(0.01)), loop, marks=marks)
            for loop, marks in [("host", ()), ("device", pytest.mark.slow)]
        ),
    ],
)
def test_a_clients_optimizer_is_optaxs(given, reference, loop):
    run = tiny.Run(loop=loop, clients={"optimizer": given, "lr": 0.01, "weight_decay": 0.1})
    run.round()
    want = by_optax(run, reference)
    np.testing.assert_allclose(run.sent[0][0], want, atol=1e-3 * float(abs(want).max()))


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({"optimizer": "adam", "algorithm": "scaffold"}, "scaffold is defined for the optimizer sgd, not adam"),
        ({"optimizer": "adma"}, "Did you mean 'adam'"),
        ({"optimizer": lambda: None}, "must take a learning rate"),
        ({"optimizer": optax.adam(1e-3)}, "not an optimiser that is already made"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(clients, message):
    with pytest.raises(fljax.InputError, match=message):
        load_study(tiny.study(clients=clients))


def test_attackers_have_their_own_rate_and_epochs_while_they_attack():
    identity = fljax.attack(lambda updates: updates, name="as_trained", flat=True)
    honest, _ = first_round()
    longer, _ = first_round(clients={"lr": 0.01, "epochs": 2})
    sent, malicious = first_round(attack=identity, attackers={"lr": 0.01, "epochs": 2})
    assert malicious.sum() == 1
    np.testing.assert_array_equal(sent, np.where(malicious[:, None], longer, honest))
    later, _ = first_round(attack=identity, attackers={"lr": 0.01, "epochs": 2, "start": 2})
    np.testing.assert_array_equal(later, honest)


def test_attackers_strike_in_every_kth_round_of_their_window():
    run = tiny.Run(attack="sign_flip", attackers={"start": 2, "every": 3, "stop": 9}, rounds=12)
    assert [r for r in range(1, 13) if run.planner.plan([r]).cohort.malicious.any()] == [2, 5, 8]


@pytest.mark.parametrize(("loop", "lanes"), LOOPS)
def test_a_loss_and_a_projection_reach_the_attackers_alone(loop, lanes):
    def count_steps(params, *, step, last):
        return jax.tree.map(lambda x: x + jnp.where(last, step, 0), params)

    @fljax.data_attack(loss=lambda loss: 0 * loss, project=count_steps)
    def idle(images, labels):
        return images, labels

    where = {"loop": loop, "lanes": lanes, "clients": {"weight_decay": 0}}
    honest, _ = first_round(**where)
    sent, malicious = first_round(attack=idle, **where)
    steps = tiny.Run().planner.plan([1]).cohort.steps[0, :-1]
    np.testing.assert_allclose(sent, np.where(malicious[:, None], steps[:, None], honest), atol=1e-6)


@pytest.mark.slow
def test_ways_of_training_compose():
    chain = {"name": "blended", "then": ["neurotoxin", {"name": "pgd", "epsilon": 0.05}, {"name": "model_replacement"}]}
    run = tiny.Run(attack=chain, **{"attackers": {"start": 2}})
    run.round()
    previous = np.abs(run.state.stages["previous_update"])
    run.round()
    [sent] = run.sent[1][run.history[1]["malicious"]]
    assert np.linalg.norm(sent) == pytest.approx(5 * 0.05, rel=1e-3)
    assert not sent[previous > np.quantile(previous, 0.951)].any()
    assert {"attack.alpha", "attack.then.then.epsilon"} <= run.federation.options.keys()


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (["model_replacement", "pgd"], "must come last"),
        ("dba", r"not an attack on updates or a way of training \(chameleon, neurotoxin, pgd\)"),
        ({"name": "pgd", "target_label": 2}, "only the way of training is taken from 'pgd'"),
    ],
)
def test_chains_that_would_drop_something_are_refused(then, message):
    with pytest.raises(fljax.InputError, match=message):
        load_study(tiny.study(attack={"name": "blended", "then": then}))


@pytest.mark.slow
def test_cells_with_different_programs_share_lanes():
    cells = [
        {"attack": {"name": "pgd", "epsilon": 0.05}, "clients": {"algorithm": "fedprox"}},
        {"attack": {"name": "pgd", "epsilon": 0.1}, "clients": {"algorithm": "scaffold"}},
        {"attack": "constrain_and_scale"},
        {"attack": {"name": "iba", "passes": 1}, "seed": 3},
        {},
    ]
    federations, lanes = tiny.federations(*cells, lanes=4, devices=2)
    together = Lockstep(lanes, trajectories := [Trajectory(federation, 3) for federation in federations])
    list(together.rounds())
    for cell, trajectory in zip(cells, trajectories, strict=True):
        np.testing.assert_allclose(together.state_of(trajectory).model, tiny.simulate(**cell).state.model, atol=1e-4)


def test_a_plain_cell_carries_nothing_for_programs():
    run = tiny.Run(attack="badnets")
    task, jobs, _ = run.lockstep.next_training()
    lane = jax.eval_shape(client.fresh_lanes, task, jobs, np.zeros(1, np.int32))
    assert (lane.origin, lane.mask, lane.modifiers, lane.progress) == (None, None, (), None)
