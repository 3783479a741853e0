"""Cases worked out from the definitions, each of which some implementation gets wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fljax import Aggregate, aggregators
from fljax.aggregators.defence import Defence
from fljax.data.forms import Pixels
from fljax.engine import optimizers, schedules, server
from fljax.engine.federation import stacked
from fljax.engine.local import algorithms, client, program
from fljax.engine.planning.plan import blank_cast
from fljax.engine.task import FlatNetwork, Task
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
    change = one_step(0.0, [4.0, 5.0], [1.0, 0, 0], origin=jnp.ones(2), terms=(program.Proximal(jnp.float32(0.1)),))
    np.testing.assert_allclose(-change, [0.3, 0.4], rtol=1e-5)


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
    state = optimizer().init(jnp.zeros(1))
    for expected in want:
        change, state = server.optimise(Configured(optimizer), 0.1, jnp.ones(1), state)
        np.testing.assert_allclose(change, expected, atol=1e-5)


def work(ids, steps):
    effective = algorithms.effective_steps(np.full(len(ids), steps), 0.0)
    return algorithms.Work(np.array(ids), np.ones(len(ids)), effective, 0.1)


def test_scaffolds_client_variate_counts_every_step():
    scaffold = algorithms.scaffold()
    state = scaffold.settle(
        jax.device_put(scaffold.init(4, 1)), None, jnp.array([[0.4 - 1]]), jnp.array([True]), work([0], 2 * 3)
    )
    np.testing.assert_allclose(state["clients"][0], 1, rtol=1e-6)


def test_scaffolds_server_variate_divides_by_all_clients_and_skips_invalid_rows():
    state = {"clients": jnp.ones((4, 1)), "server": jnp.ones(1)}
    sent = jnp.array([[-0.3], [-0.3], [jnp.nan]])
    state = algorithms.scaffold().settle(state, None, sent, jnp.array([True, True, False]), work([0, 1, 2], 1))
    np.testing.assert_allclose(state["clients"].ravel(), [3, 3, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(state["server"], 2, rtol=1e-6)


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

    task, adam = tiny_task(OneNorm, {}, (1, 1, 2)), Configured(optimizers.fedadam)
    fedadam = server.Server(Defence(Configured(aggregators.fedavg)), adam, 0.1, task.net.params, 0, 3, False)
    received = server.Received(blank_cast(3, False), jnp.full((3, 4), -0.005), jnp.full((3, 4), 0.005))
    served = server.serve(
        task, fedadam, server.ServerState(jnp.full(8, 0.01), adam().init(jnp.zeros(4)), None), received
    )
    np.testing.assert_allclose(task.net.whole.unflatten(served.state.model)["buffers"]["norm"]["var"], 0.005, rtol=1e-6)


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9, 0.99])
def test_effective_steps_are_the_sum_of_the_velocities(momentum):
    want = np.cumsum(np.cumsum(momentum ** np.arange(300.0)))
    np.testing.assert_allclose(algorithms.effective_steps(np.arange(1, 301), np.float32(momentum)), want, rtol=3e-5)


def test_schedules():
    assert [schedules.cosine(round=r, rounds=4) for r in (1, 3)] == pytest.approx([1, 0.5])
    assert [schedules.step(round=r, every=2) for r in (1, 2, 3)] == pytest.approx([1, 1, 0.1])
