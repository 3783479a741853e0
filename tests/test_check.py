"""The property table: every built-in component has the properties, and faulty ones are caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax import tree
from fljax.aggregators import AGGREGATORS, Aggregate, Mixed
from fljax.aggregators.base import Aggregator, PreAggregator
from fljax.aggregators.learned.encoder import Encoder, initial_weights
from fljax.aggregators.learned.features import PROFILE
from fljax.attacks import ATTACKS
from fljax.attacks.base import Attack, DataAttack
from fljax.check import check
from fljax.registry import Component
from tests.aggregators.support import STEPS

EXEMPT = {"monna": ["client order"], "bucketing": ["client order"], "attention": ["pytree", "smallest n"]}
QUICK = {"fedavg", "krum", "centered_clipping", "bucketing", "sign_flip", "neurotoxin"}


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
    untrained = Encoder(initial_weights(24 + 3 * PROFILE, False, np.random.default_rng(0)), {"profiles": True})
    findings = check([component], {"attention": {"encoder": untrained}})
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
]


@pytest.mark.parametrize(("component", "expected"), FAULTY, ids=[component.name for component, _ in FAULTY])
def test_a_fault_fails_its_own_properties(component, expected):
    assert list(failures(component)) == expected


def test_an_exception_is_one_failed_finding():
    def broken(updates):
        raise KeyError("layer")

    assert check([Aggregator(broken)]) == [("broken", "runs", "failed", "KeyError: 'layer'")]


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
