"""A method that is only named must be that method at its best."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import fljax
from fljax import aggregators
from fljax.errors import InputError
from fljax.study.study import load_study
from tests import tiny


def honest(n=10, d=500):
    """Rows of length about 0.5, with a common direction and as much noise again."""
    rng = np.random.default_rng(0)
    return ((rng.normal(size=d) + rng.normal(size=(n, d))) * 0.5 / np.sqrt(2 * d)).astype(np.float32)


def progress(update, rows):
    """The share of the honest mean's step that an aggregate takes."""
    return float(np.asarray(update) @ rows.mean(0) / (rows.mean(0) @ rows.mean(0)))


@pytest.mark.parametrize("sent", ["zero", "huge", "on the start"])
def test_the_geometric_median_comes_close_to_the_true_one_wherever_attackers_sit(sent):
    rows = honest(9, 60)
    extra = {"zero": 0 * rows[0], "huge": -1e6 * rows[0], "on the start": np.sort(rows, axis=0)[3]}[sent]
    x = np.vstack([rows, extra, extra])

    def gradient(z):
        return ((z - x) / np.linalg.norm(z - x, axis=1, keepdims=True)).sum(0)

    true = minimize(lambda z: np.linalg.norm(x - z, axis=1).sum(), rows.mean(0).astype(float), jac=gradient).x
    assert np.linalg.norm(aggregators.geometric_median(x).update - true) < 0.05 * np.linalg.norm(true)


@pytest.mark.parametrize("name", ["centered_clipping", "norm_clipping", "sparsefed"])
def test_a_clipping_rule_clips_at_any_scale(name):
    rule = jax.jit(getattr(aggregators, name))
    steps = [progress(rule(s * np.vstack([honest(), -50 * honest()[:2]])).update, s * honest()) for s in (1, 1e-3, 1e3)]
    assert 0.1 < steps[0] < 1
    np.testing.assert_allclose(steps, steps[0], rtol=1e-3)


def test_the_default_radius_follows_the_median_of_the_valid_lengths():
    x = np.array([[1], [-2], [3], [50], [np.nan]], np.float32)
    assert aggregators.static_clipping(x).updates[:, 0].tolist() == [1, -2, 2.5, 2.5, 0]
    assert aggregators.norm_clipping(x).update.item() == pytest.approx(1)
    assert aggregators.centered_clipping(x + 7, state=jnp.full(1, 7.0)).update.item() == pytest.approx(7 + 2.25 / 4)


def test_dnc_finds_the_attacker_that_a_further_one_hides():
    rows = honest()
    x = np.vstack([rows, -1000 * rows[0], 30 * np.roll(rows[1], 1)])
    assert np.flatnonzero(aggregators.dnc(x, f=2).weights == 0).tolist() == [10, 11]
    assert aggregators.dnc(x, f=2, one_by_one=False).weights[11] > 0


@pytest.mark.parametrize("root", [{}, {"root_update": honest()[0]}], ids=["median", "root"])
def test_monna_trusts_no_row(root):
    x = np.vstack([-50 * honest()[:2], honest()])
    assert not aggregators.monna(x, f=2, **root).weights[:2].any()


def test_zeno_rejects_a_huge_update_that_leaves_the_function_as_it_is():
    rng = np.random.default_rng(0)
    params = {"a": rng.standard_normal((200, 16), "f") / 14, "b": rng.standard_normal((16, 4), "f") / 4}
    inputs = rng.standard_normal((8, 200), "f")
    inspector = aggregators.Inspector.of(
        lambda p, x: jax.nn.relu(x @ p["a"]) @ p["b"], params, inputs, np.arange(8) % 4
    )
    noise = [jax.tree.map(lambda leaf: 0.02 * rng.standard_normal(leaf.shape, "f"), params) for _ in range(9)]
    updates = fljax.tree.stack([*noise, {"a": 9 * params["a"], "b": -0.9 * params["b"]}])
    zeno = functools.partial(aggregators.zeno, f=1, key=jax.random.key(0), client_lr=0.3, inspector=inspector)
    assert jax.jit(zeno)(updates).weights[9] == 0
    assert jax.jit(functools.partial(zeno, penalty="mean"))(updates).weights[9] > 0


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"aggregator": "fltrust"}, None),
        ({"aggregator": "monna", "server": {"root_batch_size": 5}}, None),
        ({"aggregator": "fltrust", "server": {"root_epochs": 1}}, 3),
        ({"aggregator": "fedpareto"}, 6),
        ({"aggregator": "monna", "server": {"root_size": 0}}, 0),
    ],
)
def test_the_root_run_takes_the_clients_mean_number_of_steps(changes, steps):
    run = tiny.Run(clients={"batch_size": 8, "epochs": 2}, **changes)
    usual = round(np.mean([2 * -(-len(own) // 8) for own in run.population.train]))
    assert usual not in (3, 6)
    assert run.planner.plan([1]).cohort.steps[0, -1] == (usual if steps is None else steps or 1)
    assert run.federation.settings.trains_root == (steps != 0)


def test_only_cells_whose_root_run_has_changed_have_new_names():
    def marked(**changes):
        return "root_steps" in load_study(tiny.study(**changes)).cells[0].identity["server"]

    assert marked(aggregator="fltrust")
    assert not (marked() or marked(aggregator="fedpareto") or marked(aggregator="fltrust", server={"root_epochs": 1}))


def test_fldetector_acts_in_a_short_run_and_takes_back_what_the_attackers_did():
    noise = {"name": "gaussian", "std": 5.0}
    everyone = {"clients": {"per_round": 8}, "partition": "iid", "server": {"optimizer": "fedavgm"}}
    run = tiny.Run(aggregator="fldetector", attack=noise, rounds=8, **everyone)
    for _ in range(3):
        run.round()
    assert [record["recorded/restart"] for record in run.history] == [0, 0, 1]
    np.testing.assert_array_equal(run.state.model, run.federation.first_model)
    assert not any(leaf.any() for leaf in jax.tree.leaves(run.state.stages["optimizer"]))
    run.round()
    assert (run.history[-1]["attacker_weight"], run.history[-1]["recorded/restart"]) == (0, 0)


@pytest.mark.parametrize(
    ("rounds", "restart", "expected"), [(100, "auto", 1), (8, "auto", 0), (8, True, 1), (100, False, 0)]
)
def test_a_late_ban_of_a_client_that_did_little_restarts_nothing(rounds, restart, expected):
    state, given = (
        None,
        dict(global_params=jnp.zeros(2), key=jax.random.key(0), start=2, num_rounds=rounds, restart=restart),
    )
    for sign in (1, -1, 1):
        (_, weights, state), records = aggregators.fldetector.run(
            jnp.ones((5, 2)).at[4].multiply(sign), given | {"state": state}
        )
    assert (weights[4], records["restart"]) == (0, expected)


def test_a_wait_as_long_as_the_study_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"fldetector.*rounds > start.*rounds = 3, start = 20"):
        fljax.run(tiny.study(aggregator={"name": "fldetector", "start": 20}), tmp_path)


def test_an_earlier_releases_cell_is_never_pooled_with_its_mended_namesake(tmp_path, monkeypatch):
    fljax.run(tiny.study(aggregator="fltrust", rounds=1), tmp_path)
    monkeypatch.setattr(aggregators.fltrust, "root_by_epochs", True)
    fljax.run(tiny.study(aggregator="fltrust", rounds=1), tmp_path)
    assert fljax.load(tmp_path, all=True).cells["aggregator.hash"].nunique() == 2
