"""The pure core, under JAX's transformations, against the study runner."""

import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fljax
from fljax.attacks.base import Attack
from fljax.columns import DIAGNOSTICS, METRICS
from fljax.models.blocks import ConvNorm, Style
from fljax.models.initialisers import WeightSampler, fan_in_uniform
from fljax.models.layers import Mode
from fljax.study.entries import KINDS
from tests import kinds, tiny
from tests.models.folders import resnet_folder


def loss_after(federation, plans):
    state, _ = jax.lax.scan(federation.round, federation.init(), plans)
    return federation.evaluate(state)["loss"]


@pytest.mark.optimised
def test_a_scan_gives_the_numbers_of_a_study(tmp_path):
    study = tiny.study(aggregator="fedpareto", attack={"name": "badnets", "then": "sign_flip"}, rounds=10)
    results, federation = fljax.run(study, tmp_path, seed=2), fljax.federation(study, seed=2)
    state, diagnostics = jax.lax.scan(federation.round, federation.init(), federation.plans(1, 10))
    assert state.round == 10
    assert jax.tree.map(float, federation.evaluate(state)) == pytest.approx(
        results.rounds[list(METRICS)].iloc[-1].dropna().to_dict(), abs=1e-4
    )
    for name in DIAGNOSTICS:
        np.testing.assert_allclose(diagnostics[name], results.rounds[name], atol=1e-4)
    chex.assert_trees_all_close(federation.params(state), results.model(results.cells["cell"][0]).params, atol=1e-4)


@pytest.mark.slow
def test_rounds_can_be_planned_in_parts_and_taken_one_by_one():
    federation = fljax.federation(tiny.study(attackers={"sampling": "random"}, attack="sign_flip"))
    whole, last = federation.plans(1, 3), federation.plans(3, 3)
    chex.assert_trees_all_equal(jax.tree.map(lambda leaf: leaf[2:], whole), last)
    state = federation.init()
    for round in range(3):
        state, _ = federation.round(state, jax.tree.map(lambda leaf, r=round: leaf[r], whole))
    assert federation.evaluate(state)["loss"] == pytest.approx(float(loss_after(federation, whole)), abs=1e-6)


@pytest.mark.slow
def test_one_program_serves_every_option_and_seed_and_holds_no_data():
    federations = [
        fljax.federation(tiny.study(attack={"name": "sign_flip", "scale": scale}, clients={"lr": lr}), seed=seed)
        for scale, lr, seed in [(1, 0.05, 1), (3, 0.05, 1), (2.5, 0.01, 2**40)]
    ]
    chex.clear_trace_counter()
    program = jax.jit(chex.assert_max_traces(loss_after, n=1))
    plans = [federation.plans(1, 3) for federation in federations]
    losses = list(map(program, federations, plans))
    assert len(set(map(float, losses))) == 3
    assert len(program.lower(federations[0], plans[0]).as_text()) < tiny.dataset().x_train.size * 2 + 300_000
    assert not [x for x in jax.make_jaxpr(loss_after)(federations[0], plans[0]).consts if np.size(x) > 50_000]
    together = jax.vmap(loss_after)(
        *jax.tree.map(lambda *leaves: jnp.stack(leaves), *zip(federations, plans, strict=True))
    )
    np.testing.assert_allclose(together, losses, atol=1e-5)


@fljax.model(version=1)
class BuiltInLayers(nnx.Module):
    """fljax's own convolution and batch norm, whose gradients are written by hand, under a smooth activation."""

    def __init__(self, *, num_classes, rngs):
        self.block = ConvNorm(Style(WeightSampler(rngs), "batch", fan_in_uniform, jnp.tanh), 1, 3, 3)
        self.out = nnx.Linear(192, num_classes, rngs=rngs)

    def __call__(self, x, train, mask):
        return self.out(self.block(x, Mode(train, mask)).reshape(len(x), -1))


@pytest.mark.parametrize(
    ("key", "cell"),
    [
        ("attack.scale", {"model": BuiltInLayers, "attack": "sign_flip", "clients": {"lr": 0.01}}),
        pytest.param(
            "clients.lr",
            {"model": BuiltInLayers, "clients": {"lr": 0.01}, "execution": {"lanes": 2, "conv": "per_lane"}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_gradient_agrees_with_a_finite_difference(key, cell):
    federation = fljax.federation(tiny.study(**cell))
    plans, value = federation.plans(1, 3), federation.options[key]
    both = jax.jit(jax.value_and_grad(lambda value: loss_after(federation.with_options({key: value}), plans)))
    difference = (both(1.02 * value)[0] - both(0.98 * value)[0]) / (0.04 * value)
    assert both(value)[1] == pytest.approx(float(difference), rel=0.03)


def compilations(caplog, name):
    return sum(f"Compiling jit({name})" in record.message for record in caplog.records)


@pytest.mark.slow
def test_a_sweep_of_a_float_option_compiles_once(tmp_path, caplog):
    chex.clear_trace_counter()

    @fljax.attack(flat=True, version=1)
    def stretch(updates, *, factor: float = 1.0):
        return factor * updates

    jax.clear_caches()
    study = tiny.study(matrix={"attack": ["sign_flip", stretch], "clients.lr": [0.01, 0.02]}, execution={"devices": 1})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        cells = fljax.run(study, tmp_path, **{"attack.scale": [0.5, 1, 2, 3, 4], "attack.factor": [-2, 5]}).cells
    assert [compilations(caplog, name) for name in ("attack_updates", "device_loop", "aggregation")] == [2, 1, 1]
    assert cells["loss"].nunique() == len(cells) - 2  # sign_flip at 2 is stretch at -2


def test_options_that_a_users_function_needs_as_numbers_stay_constants(tmp_path):
    @fljax.attack(flat=True, version=1)
    def branching(updates, *, server_lr, share: float = 0.5, scale: float = 2.0, tau: float | str = 1.0):
        assert isinstance(tau, float)
        return updates.at[:, : int(share * updates.shape[1])].multiply(-scale / float(server_lr))

    study = tiny.study(attack=branching, server={"lr": 0.5})
    assert {key for key in fljax.federation(study).options if not key.startswith("clients")} == {"attack.scale"}
    plain = fljax.run(tiny.study(attack={"name": "sign_flip", "scale": 4}, server={"lr": 0.5}), tmp_path).cells
    assert fljax.run(study, tmp_path, **{"attack.share": 1}).cells["loss"][0] == pytest.approx(plain["loss"][0])


def test_misuse_is_named():
    with pytest.raises(fljax.InputError, match="has 20 cells"):
        fljax.federation("quickstart")
    federation = fljax.federation(tiny.study(attack="sign_flip", clients={"schedule": "cosine"}))
    for call, message in [
        (lambda: federation.plans(0, 2), "count from 1"),
        (lambda: federation.plans(1, 4), "ends in round 3"),
        (lambda: federation.with_options({"attack.scal": 1}), "Did you mean 'attack.scale'"),
        (lambda: federation.round(federation.init(), federation.plans(1, 2)), "one round's plan"),
        (lambda: jax.jit(lambda own: own.plans(1, 2))(federation), "drawn on the host"),
    ]:
        with pytest.raises(fljax.InputError, match=message):
            call()


QUICK_FIT = {"fit": {"rounds": 2, "steps": 2, "attacks": ["ipm"]}}
RULES = [{"name": rule.name, **QUICK_FIT} if rule.prepare else rule.name for rule in KINDS["aggregator"][0]]
RULES += [{"name": "trimmed_mean", "pre": [step.name]} for step in KINDS["pre"][0]]
SMALL = {"dba": {"bar_length": 2}, "a3fl": {"passes": 1, "step_size": 1e-4}, "iba": {"passes": 1}}
FOR_IMAGES = [attack.name for attack in KINDS["attack"][0] if isinstance(attack, Attack) or attack.fits("images")]
ATTACKS = [{"name": name, **SMALL.get(name, {})} for name in FOR_IMAGES]


EVERYONE = {"rounds": 10, "clients": {"per_round": 8}, "attackers": {"count": 1}}


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "attack"), list(zip(RULES, ATTACKS * 2, strict=False)), ids=str)
def test_every_rule_and_attack_scans(rule, attack):
    """`scan` refuses a state whose shapes or types change from round to round."""
    assert len(ATTACKS) <= len(RULES) <= 2 * len(ATTACKS)
    federation = fljax.federation(tiny.study(aggregator=rule, attack=attack, **EVERYONE))
    chex.assert_shape(jax.eval_shape(loss_after, federation, federation.plans(1, 10)), ())


CARRIED = [
    ("centered_clipping", "mimic"),
    ("clipped_clustering", "mpaf"),
    ("foolsgold", "neurotoxin"),
    ("fedpareto_verified", "iba"),
    ("sparsefed", "poisonedfl"),
    ("fldetector", "a3fl"),
    ("fltrust", "adaptive"),
    ({"name": "attention", **QUICK_FIT}, "gaussian"),
    ({"name": "zeno", "pre": ["bucketing"]}, "edge_case"),
]
"""Every kind of state and of input. The two drivers call the same stages, and differ only in how they carry these."""


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "attack"), CARRIED, ids=str)
def test_a_scan_carries_its_state_to_the_loss_of_a_study(rule, attack, tmp_path):
    study = tiny.study(aggregator=rule, attack={"name": attack, **SMALL.get(attack, {})}, **EVERYONE)
    federation = fljax.federation(study)
    [loss] = fljax.run(study, tmp_path).cells["loss"]
    assert loss_after(federation, federation.plans(1, 10)) == pytest.approx(loss, abs=1e-4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", [model.name for model in KINDS["model"][0]])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_models_round_lowers_for_a_tpu(model, precision, tmp_path):
    study = {"model": model, "precision": precision, "attack": "badnets", "execution": {"lanes": 4, "conv": "grouped"}}
    if model == "pretrained":
        study["model"] = {"name": model, "source": str(resnet_folder(tmp_path / "resnet")), "train": "lora"}
    elif model in ("bag", "gru", "transformer"):
        study = kinds.study(tmp_path, "text", **study | {"attack": "word_trigger"})
    federation = fljax.federation(study)
    leaves, structure = jax.tree.flatten(
        (federation, federation.first_state(), jax.tree.map(lambda leaf: leaf[0], federation.plans(1, 1)))
    )
    round = jax.jit(lambda *leaves: fljax.Federation.round(*structure.unflatten(leaves))[0].model)
    exported = jax.export.export(round, platforms=["tpu"])(*leaves)
    assert exported.out_avals[0].shape == federation.first_model.shape
