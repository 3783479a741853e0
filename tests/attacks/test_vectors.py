"""The attacks against the outputs of public implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax import attacks, tree
from tests.attacks.support import defence, every_form, with_attackers
from tests.reference import cases

plain_and_jit = pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])


def named_cases(*names):
    found = [pytest.param(name, *case.values, id=case.id) for name in names for case in cases(name)]
    return pytest.mark.parametrize(("name", "case"), found)


@every_form
@named_cases("sign_flip", "model_replacement", "omniscient")
def test_attacks_on_the_own_update(name, case, form):
    updates = case.inputs["updates"]
    given = {"trainable": form.view(case.inputs["trainable"] == 1)} if name == "omniscient" else {}
    sent = form.send(getattr(attacks, name), updates, np.ones(len(updates), bool), **given, **case.params)
    case.check(sent, case.expected["updates"])


@every_form
@pytest.mark.parametrize("case", cases("gaussian"))
def test_gaussian(case, form, monkeypatch):
    updates, key = case.inputs["updates"], jax.random.key(0)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(updates)))
    monkeypatch.setattr(
        jax.random, "normal", lambda key, *_: jnp.asarray(case.inputs["noise"])[jnp.argmax(keys == key)]
    )
    sent = form.send(attacks.gaussian, updates, np.ones(len(updates), bool), key=key, **case.params)
    case.check(sent, case.expected["updates"])


def check_crafted(attack, case, form, attackers, want, **given):
    honest = case.inputs["updates"]
    updates, malicious = with_attackers(honest, attackers)
    sent = form.send(attack, updates, malicious, **given)
    np.testing.assert_array_equal(sent[~malicious], honest)
    case.check(sent[malicious], np.tile(want, (attackers, 1)))


@every_form
@named_cases("ipm", "alie", "min_max", "min_sum", "mimic")
def test_crafted_attacks(name, case, form):
    check_crafted(getattr(attacks, name), case, form, 2, case.expected["malicious"], **case.params)


@every_form
@pytest.mark.parametrize("case", cases("alie_auto"))
def test_alie_derives_tau(case, form):
    check_crafted(attacks.alie, case, form, case.params["f"], case.expected["malicious"], tau="auto")


@every_form
@named_cases("opt_ipm", "opt_alie")
def test_line_searches(name, case, form):
    options = dict(case.params)
    attackers = options.pop("f")
    server = defence(options.pop("aggregator"), options.pop("pre_aggregators"))
    check_crafted(getattr(attacks, name), case, form, attackers, case.expected["malicious"], defence=server, **options)


@every_form
@pytest.mark.parametrize("case", cases("fang_trimmed_mean"))
def test_fang_trimmed_mean(case, form, monkeypatch):
    updates, malicious = with_attackers(case.inputs["updates"], 1)
    ends = []
    for draw in (0, 1):
        monkeypatch.setattr(jax.random, "uniform", lambda _, shape, dtype, draw=draw: jnp.full(shape, draw, dtype))
        ends.append(form.send(attacks.fang_trimmed_mean, updates, malicious, key=jax.random.key(0), **case.params)[-1])
    case.check(np.min(ends, axis=0), case.expected["low"])
    case.check(np.max(ends, axis=0), case.expected["high"])


@every_form
@pytest.mark.parametrize("case", cases("mpaf"))
def test_mpaf(case, form):
    model, base = case.inputs["global_params"], case.inputs["base_params"]
    given = dict(global_params=form.view(model), state=base, **case.params)
    case.check(form.send(attacks.mpaf, model[None], np.ones(1, bool), **given)[0], case.expected["malicious"])


@plain_and_jit
@pytest.mark.parametrize("case", cases("badnets"))
def test_badnets(case, wrap):
    normalised = case.inputs["images"].transpose(0, 2, 3, 1)
    mean, std = np.float32([[0.4, 0.5, 0.3], [0.2, 0.3, 0.25]])[:, : normalised.shape[-1]]
    poison = wrap(lambda x, y: attacks.badnets(x, y, space="normalized", pixel_mean=mean, pixel_std=std, **case.params))
    images, labels = poison(mean + std * normalised, case.inputs["labels"])
    case.check(((np.asarray(images) - mean) / std).transpose(0, 3, 1, 2), case.expected["images"])
    np.testing.assert_array_equal(labels, case.expected["labels"])


@plain_and_jit
@pytest.mark.parametrize("case", cases("label_flip") + cases("label_flip_directed"))
def test_label_flip(case, wrap):
    clean = np.full((len(case.inputs["labels"]), 2, 2, 1), 0.5, np.float32)
    images, labels = wrap(lambda x, y: attacks.label_flip(x, y, **case.params))(clean, case.inputs["labels"])
    np.testing.assert_array_equal(images, clean)
    np.testing.assert_array_equal(labels, case.expected["labels"])


@every_form
@pytest.mark.parametrize("case", cases("neurotoxin_mask"))
def test_neurotoxin_mask(case, form):
    mask = form.wrap(lambda g: attacks.neurotoxin.mask(g, **case.params))(form.view(case.inputs["gradient"]))
    np.testing.assert_array_equal(tree.ravel(mask), case.expected["mask"])
