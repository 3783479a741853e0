"""The property table: every built-in component has the properties, and faulty ones are caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax import aggregators, tree
from fljax.aggregators import AGGREGATORS, Aggregate, Mixed
from fljax.aggregators.base import Aggregator, PreAggregator
from fljax.aggregators.learned.encoder import Encoder, initial_weights
from fljax.attacks import ATTACKS
from fljax.attacks.base import Attack, DataAttack
from fljax.check import check
from fljax.check.rules import RuleTrial
from fljax.check.samples import Violation
from fljax.check.table import _attempt
from fljax.recording import record
from fljax.registry import Component
from tests.aggregators.support import STEPS
from tests.aggregators.test_attention import UNTRAINED as GENERAL

EXEMPT = {"bucketing": ["client order"], "lasa": ["pytree"], "attention": ["pytree"], "krum": ["zero updates"]}
EXEMPT |= {"attention_paper": ["pytree", "smallest n"], "zeno": ["scale"], "flare": ["scale"], "mars": ["pytree"]}
EXEMPT |= {name: ["blatant attack"] for name in ("fedavg", "rlr", "fldetector", "multi_metrics", "foolsgold")}
OF_DEFAULTS = ("scale", "attackers' rows", "zero updates", "blatant attack")
QUICK = {"fedavg", "krum", "centered_clipping", "bucketing", "sign_flip", "neurotoxin", "word_trigger"}


def failures(component, **options):
    return {f.property: f.detail for f in check([component], {component.name: options}) if f.outcome == "failed"}


@pytest.mark.parametrize(
    "component",
    [
        pytest.param(c, id=c.name, marks=() if c.name in QUICK else pytest.mark.slow)
        for c in (*AGGREGATORS, *STEPS, *ATTACKS)
    ],
)
def test_built_in_component(component):
    shared = Encoder(initial_weights(24, True, np.random.default_rng(0)))
    encoders = {"attention": GENERAL, "attention_paper": shared}
    findings = check([component], {name: {"encoder": encoder} for name, encoder in encoders.items()})
    assert [finding for finding in findings if finding.outcome == "failed"] == []
    assert [finding.property for finding in findings if finding.outcome == "exempt"] == EXEMPT.get(component.name, [])
    assert {"runs", "jit"} < {finding.property for finding in findings}


def shortest(updates, *, f, valid, rank_invalid_last=True):
    norms = jnp.where(valid | (not rank_invalid_last), tree.norms(updates), jnp.inf)
    weights = (jnp.argsort(jnp.argsort(norms)) < len(norms) - f) / (len(norms) - f)
    return Aggregate(tree.weighted_sum(updates, weights), weights)


def test_a_rule_on_pytrees_passes_until_an_option_makes_it_pick_zeroed_rows():
    assert failures(Aggregator(shortest)) == {}
    failed = failures(Aggregator(shortest), rank_invalid_last=False)
    assert list(failed) == ["invalid rows"]
    assert "ask for `valid`" in failed["invalid rows"]


def first_row(updates):
    return updates[0]


def branches_on_values(updates):
    return updates.mean(0) if updates.sum() > 0 else -updates.mean(0)


def unnormalised(updates):
    return Aggregate(updates.mean(0), jnp.full(len(updates), 2.0))


def unit_lengths(updates):
    return jnp.mean(updates / tree.norms(updates)[:, None], axis=0)


def trims_by_slicing(updates, *, f):
    return jnp.sort(updates, axis=0)[f:-f].mean(0)


def per_tensor(updates):
    return jax.tree.map(lambda leaf: leaf.mean(0) / (1 + jnp.abs(leaf).sum()), updates)


def widens(updates):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), updates)


def sums_rows(updates):
    return Mixed(updates.sum(0, keepdims=True), jnp.full((1, len(updates)), 2.0))


def divides_by_honest_count(updates, *, malicious):
    return -jnp.where(malicious[:, None], 0, updates).sum(0) / jnp.sum(~malicious)


def indexes_by_mask(updates, *, malicious):
    return -updates[~malicious].sum(0)


def shifts_labels(images, labels):
    return images, labels + 1


def idle_backdoor(images, labels, *, target_label=0):
    return images, labels


def records_in_a_branch(updates):
    return jax.lax.cond(updates[0, 0] > 0, lambda x: record("score", x[:, 0]) or x.mean(0), lambda x: x[0], updates)


def relabels(inputs, labels):
    return inputs, 0 * labels


def distance(params, global_params):
    return jnp.linalg.norm(tree.ravel(params) - tree.ravel(global_params))


def onto_the_sphere(params, *, global_params):
    return jax.tree.map(lambda w, start: start + (w - start) / distance(params, global_params), params, global_params)


def writes_last_token(tokens, labels):
    return tokens.at[:, -1].set(1), labels


FAULTY = [
    (Aggregator(first_row, flat=True), ["client order"]),
    (Aggregator(branches_on_values, flat=True), ["jit", "vmap"]),
    (Aggregator(unnormalised, flat=True), ["weights", "invalid rows", "smallest n"]),
    (Aggregator(unit_lengths, flat=True), ["invalid rows"]),
    (Aggregator(trims_by_slicing, flat=True, requires="n > 2f"), ["smallest n"]),
    (Aggregator(per_tensor), ["pytree"]),
    (Aggregator(first_row, name="impossible", requires="n < 0"), ["runs"]),
    (PreAggregator(widens), ["shapes and dtypes"]),
    (PreAggregator(sums_rows, flat=True), ["weights", "invalid rows", "smallest n"]),
    (Attack(lambda updates: updates, name="idle"), ["effect"]),
    (Attack(divides_by_honest_count, flat=True), ["no honest client"]),
    (Attack(indexes_by_mask, flat=True), ["jit"]),
    (DataAttack(shifts_labels), ["valid batch"]),
    (
        DataAttack(idle_backdoor, trigger=lambda images: images, gradient_mask=lambda previous_update: 1.0),
        ["effect", "trigger", "gradient mask"],
    ),
    (Aggregator(records_in_a_branch, flat=True), ["runs"]),
    (DataAttack(relabels, name="grows", init=lambda: jnp.zeros(1), adapt=lambda state: jnp.zeros(2)), ["runs"]),
    (DataAttack(relabels, name="diverges", init=lambda: 0.0, adapt=lambda state: 1 / state), ["state"]),
    (DataAttack(relabels, name="sphere", project=onto_the_sphere), ["project"]),
    (DataAttack(relabels, name="vector", loss=lambda loss, logits, labels, losses: losses(logits, labels)), ["loss"]),
    (
        Attack(
            lambda updates: updates, name="root", loss=lambda params, global_params: distance(params, global_params)
        ),
        ["loss"],
    ),
    (DataAttack(writes_last_token, kinds="text"), ["valid batch"]),
]


@pytest.mark.parametrize(("component", "expected"), FAULTY, ids=[component.name for component, _ in FAULTY])
def test_a_fault_fails_its_own_properties(component, expected):
    assert [name for name in failures(component) if name not in OF_DEFAULTS] == expected


@pytest.mark.parametrize(
    ("rule", "options", "expected"),
    [
        (aggregators.centered_clipping, {"tau": 100.0}, ["scale", "blatant attack"]),
        (aggregators.norm_clipping, {"max_norm": 3.0}, ["scale"]),
        (aggregators.static_clipping, {"max_norm": 2.0}, ["scale"]),
        (aggregators.geometric_median, {"start": "zero", "nu": 1e-6, "iterations": 3}, ["zero updates"]),
        (aggregators.monna, {"index": 0}, ["attackers' rows", "blatant attack"]),
        (Aggregator(lambda updates: updates.mean(0), name="mean", flat=True), {}, ["blatant attack"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_default_that_only_seems_to_defend_is_told(rule, options, expected):
    trial = RuleTrial(rule, options)
    trial.runs()
    found = [name for name in OF_DEFAULTS if _attempt(rule, name, trial.properties()[name]).outcome == "failed"]
    assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, own in EXEMPT.items() if own[0] in OF_DEFAULTS[2:]])
def test_a_built_in_rule_needs_its_exemption(name):
    trial = RuleTrial(AGGREGATORS.find(name), {})
    trial.runs()
    with pytest.raises(Violation):
        trial.properties()[EXEMPT[name][0]]()


def test_an_exception_is_one_failed_finding():
    def broken(updates):
        raise KeyError("layer")

    assert check([Aggregator(broken)]) == [("broken", "runs", "failed", "KeyError: 'layer'")]


def numpy_median(updates):
    record("score", np.linalg.norm(updates, axis=1))
    return np.median(updates, axis=0)


def numpy_noise(updates, *, key):
    return updates + np.random.default_rng(key).normal(size=updates.shape[1])


def numpy_shuffle(inputs, labels):
    return inputs, np.roll(np.asarray(labels), 1)


@pytest.mark.parametrize(
    ("kind", "fn", "settings"),
    [(Aggregator, numpy_median, {"flat": True}), (DataAttack, numpy_shuffle, {"kinds": ("tables", "images")})],
)
def test_what_cannot_be_traced_is_told_its_line_and_passes_on_the_host(kind, fn, settings):
    advice = failures(kind(fn, **settings))["jit"]
    assert f"in {fn.__name__} ({__file__}, line {fn.__code__.co_firstlineno + 1})" in advice
    assert "host=True" in advice
    assert failures(kind(fn, host=True, **settings)) == {}


def test_an_attack_on_the_host_passes():
    assert failures(Attack(numpy_noise, flat=True, host=True)) == {}


@pytest.mark.slow
def test_a_rule_may_ask_for_the_round_the_rate_and_the_inspector():
    def by_loss(updates, *, valid, round, client_lr, inspector):
        losses = jax.vmap(lambda x: inspector.losses(inspector.infer(x, inspector.inputs), inspector.labels).mean())
        weights = jax.nn.softmax(-client_lr * round * losses(updates), where=valid)
        return Aggregate(tree.weighted_sum(updates, weights), weights)

    assert failures(Aggregator(by_loss)).keys() <= set(OF_DEFAULTS)


def test_the_made_up_data_holds_the_words_and_columns_that_options_name():
    assert failures(ATTACKS.find("word_trigger"), phrase="purple elephant") == {}
    assert failures(ATTACKS.find("feature_trigger"), columns={"age": 3.0}) == {}


def test_an_unknown_option_is_a_failed_finding():
    assert "Did you mean 'rank_invalid_last'?" in failures(Aggregator(shortest), rank_invalid=False)["runs"]


def test_an_exemption_needs_a_known_property_and_a_reason():
    exempt = {"client order": "The first client is trusted.", "vmap": " ", "smallest_m": "A slip."}
    findings = {finding.property: finding[2:] for finding in check([Aggregator(first_row, flat=True, exempt=exempt)])}
    assert findings["client order"] == ("exempt", "The first client is trusted.")
    assert findings["vmap"] == ("failed", "An exemption needs a reason.")
    assert findings["smallest_m"][0] == "failed"
    assert "Did you mean 'smallest n'?" in findings["smallest_m"][1]


def test_other_components_are_passed_over():
    assert check([Component(lambda: None)]) == []
