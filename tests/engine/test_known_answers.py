"""Cases worked out from the definitions, each of which some implementation gets wrong."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fljax import Aggregate, aggregators
from fljax.aggregators.defence import Defence
from fljax.clients import algorithms, schedules
from fljax.data.forms import Pixels
from fljax.engine import optimizers, teams
from fljax.engine.local import client
from fljax.engine.planning.plan import blank_cohort
from fljax.engine.round import Round
from fljax.engine.stacking import stacked
from fljax.engine.stages import server
from fljax.engine.stages.settle import Settle, SettleAlgorithm
from fljax.engine.stages.train import AlgorithmHooks
from fljax.engine.task import FlatNetwork, Layout, Task
from fljax.models import as_model, build_network
from fljax.registry import Configured


class Slope(nnx.Module):
    """Two weights, on which the loss of label 0 has the gradient `slope`."""

    def __init__(self, *, slope: float = 1.0):
        self.slope = slope
        self.w = nnx.Param(jnp.zeros(2))

    def __call__(self, x):
        return jnp.tile(jnp.stack([-self.slope * self.w[...].sum(), 1e3]), (len(x), 1))


def tiny_task(module, options, shape):
    net = FlatNetwork(build_network(as_model(module), options, input_shape=shape, num_classes=2))
    return Task(None, None, None, None, Pixels(0.0, 1.0), net, 2)


def one_step(slope, theta, rates, **extras):
    batch = client.Batch(jnp.zeros((2, 1, 1, 1)), jnp.zeros(2, int), jnp.int32(2), jnp.zeros(2, jnp.uint32))
    lane = client.Lane.begin(None, jnp.zeros(0), jnp.array(theta), jnp.array(rates), **extras)
    stepped = client.step(tiny_task(Slope, {"slope": slope}, (1, 1, 1)), *stacked([(lane, batch, np.True_)]))
    return stepped.params[0] - lane.params


def test_local_momentum_starts_from_zero_in_every_round():
    np.testing.assert_allclose(one_step(1.0, [-0.1, -0.1], [0.1, 0.9, 0]), -0.1, rtol=1e-5)


def test_fedprox_gradient():
    given = {"params": jnp.array([4.0, 5.0]), "global_params": jnp.ones(2)}
    np.testing.assert_allclose(algorithms.fedprox(jnp.zeros(2), mu=0.1, **given), [0.3, 0.4], rtol=1e-5)


def test_a_gradient_mask_also_stops_weight_decay():
    change = one_step(1.0, [4.0, 5.0], [0.1, 0.9, 0.5], mask=jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(change, [-0.3, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "want"),
    [
        (optimizers.sgd, [0.1, 0.1]),
        (optimizers.fedavgm, [0.1, 0.19]),
        (optimizers.fedadam, [0.09901, 0.13374]),
        (optimizers.fedadagrad, [0.1 / 1.001, 0.1 / (2**0.5 + 1e-3)]),
        (optimizers.fedyogi, [0.09901, 0.019 / (0.02**0.5 + 1e-3)]),
    ],
)
def test_server_steps_for_two_unit_aggregates(optimizer, want):
    given = Configured(optimizer), 0.1, Layout(jnp.zeros(1)), jnp.zeros(1)
    state = optimizers.first_state(*given)
    for expected in want:
        change, state = optimizers.optimise(*given, jnp.ones(1), state)
        np.testing.assert_allclose(change, expected, atol=1e-5)


def scaffold_after(sent, steps, variate):
    """The variates of four clients and of the server, once the first few have sent these updates at a rate of 0.1."""
    n, updates = len(sent), jnp.array(sent)[:, None] * jnp.ones(2)
    round = Round(
        task=tiny_task(Slope, {}, (1, 1, 1)),
        model=jnp.zeros(2),
        cohort=blank_cohort(n, False)._replace(owners=np.array([*range(n), 4]), steps=np.full(n + 1, steps)),
        stages={"algorithm": jnp.full(2, variate)},
        clients={"algorithm": jnp.full((4, 2), variate)},
        updates=updates,
        client_lr=0.1,
        aggregate=Aggregate(jnp.zeros(2)),
        accepted=jnp.isfinite(updates[:, 0]),
    )
    round = teams.stepped(SettleAlgorithm(AlgorithmHooks(Configured(algorithms.scaffold)), 0.0, 4), round)
    return teams.stepped(Settle(), round).clients["algorithm"][:, 0], round.stages["algorithm"]


def test_scaffolds_client_variate_counts_every_step():
    np.testing.assert_allclose(scaffold_after([0.4 - 1], 2 * 3, 0.0)[0][0], 1, rtol=1e-6)


def test_scaffolds_server_variate_divides_by_all_clients_and_skips_invalid_rows():
    clients, on_server = scaffold_after([-0.3, -0.3, np.nan], 1, 1.0)
    np.testing.assert_allclose(clients, [3, 3, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(on_server, 2, rtol=1e-6)


def test_statistics_follow_the_rules_weights():
    result = aggregators.fedavg(jnp.ones((2, 1)), num_samples=jnp.array([1, 3]))
    assert server.merge_statistics(jnp.zeros(1), jnp.array([[0.0], [4.0]]), jnp.ones(2, bool), result) == 3


def test_statistics_without_weights_take_the_median_of_valid_rows():
    statistics, valid = jnp.array([[1.0], [2.0], [9.0], [jnp.nan]]), jnp.arange(4) < 3
    assert server.merge_statistics(jnp.zeros(1), statistics, valid, Aggregate(jnp.ones(1))) == 2


@pytest.mark.parametrize("weights", [None, np.zeros(2)])
def test_statistics_stay_after_a_zero_step(weights):
    zero = Aggregate(jnp.zeros(1), weights)
    assert server.merge_statistics(jnp.array([7.0]), jnp.ones((2, 1)), jnp.ones(2, bool), zero) == 7


def test_fedadam_does_not_touch_a_variance():
    class OneNorm(nnx.Module):
        def __init__(self, *, rngs):
            self.norm = nnx.BatchNorm(2, rngs=rngs)

        def __call__(self, x):
            return self.norm(x.reshape(-1, 2))

    task, adam = tiny_task(OneNorm, {}, (1, 1, 2)), server.ServerStep(Configured(optimizers.fedadam), 0.1, None)
    sent = {"updates": jnp.full((3, 4), -0.005), "statistics": jnp.full((3, 4), 0.005)}
    round = Round(task, jnp.full(8, 0.01), blank_cohort(3, False), **sent)
    round = round._replace(stages={adam.name: adam.init(round)})
    for stage in (server.Aggregation(Defence(Configured(aggregators.fedavg)), None, 0, 3, None, False), adam):
        round = teams.stepped(stage, round)
    np.testing.assert_allclose(task.net.whole.unflatten(round.model)["buffers"]["norm"]["var"], 0.005, rtol=1e-6)


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9, 0.99])
def test_effective_steps_are_the_sum_of_the_velocities(momentum):
    want = np.cumsum(np.cumsum(momentum ** np.arange(300.0)))
    np.testing.assert_allclose(algorithms.effective_steps(np.arange(1, 301), np.float32(momentum)), want, rtol=3e-5)


def test_schedules():
    assert [schedules.cosine(round=r, rounds=4) for r in (1, 3)] == pytest.approx([1, 0.5])
    assert [schedules.step(round=r, every=2) for r in (1, 2, 3)] == pytest.approx([1, 1, 0.1])
