import functools

import chex
import jax
import numpy as np
import pytest

import fljax
from fljax.aggregators import attention, attention_paper
from fljax.aggregators.learned.encoder import SPREAD, Encoder, initial_weights
from fljax.aggregators.learned.oddities import KINDS, WIDTH, oddities, pooled, spread
from fljax.aggregators.learned.options import GeneralFitting
from fljax.aggregators.learned.training import Passes, Rounds, detection, made_odd, train_encoder
from fljax.errors import InputError
from fljax.study.study import load_study

UNTRAINED = Encoder(initial_weights(WIDTH, False, np.random.default_rng(0)) | {SPREAD: np.float32(0.1)})
VALID = np.ones(9, bool)
LONG, SHORT, AGAINST, _, SIGNS, SHARED_TAIL, TAIL, SHARED_WAY, SHARED_PEAKS, SHARED_RARE, PEAKED = range(KINDS)
measure = jax.jit(lambda x, valid=VALID: oddities([x[:, :400], x[:, 400:403], x[:, 403:]], valid))


def honest(seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=603) + rng.normal(size=(9, 603))).astype(np.float32)


def spiked(x):
    return x + 30 * (np.arange(603) < 4)


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        (lambda x: 5 * x, [LONG]),
        (lambda x: x / 5, [SHORT]),
        (np.negative, [AGAINST, SIGNS]),
        (lambda x: x[[0, 0]], [SHARED_WAY, SHARED_PEAKS]),
        (spiked, [SHARED_TAIL, TAIL, SHARED_PEAKS, SHARED_RARE, PEAKED]),
    ],
)
def test_each_way_of_standing_out_raises_its_own_oddities(change, kinds):
    x = honest()
    x[:2] = change(x[:2])
    found = np.asarray(measure(x))
    chex.assert_shape(found, (9, 2, KINDS))  # the tensor of three entries is passed over
    assert (found[:2, 0, kinds].min(axis=0) > found[2:, 0, kinds].max(axis=0)).all()


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_copies_do_not_make_the_others_look_odd(jitter):
    x = honest()
    x[:4] = 3 * honest(1)[0] + jitter * honest(2)[:4]
    once = ~np.isin(np.arange(9), [1, 2, 3])
    found, with_one = np.asarray(measure(x)), np.asarray(measure(x * once[:, None], once))
    alone = [AGAINST, SIGNS, TAIL]
    np.testing.assert_allclose(found[4:, :, alone], with_one[4:, :, alone], atol=1e-5)
    assert found[:4, :, SHARED_WAY].min() > found[4:, :, SHARED_WAY].max() + 2


def test_a_majority_is_not_taken_for_copies():
    x = honest()
    x[:5] = x[0]
    found = np.asarray(measure(x))
    np.testing.assert_allclose(found[:5], 0, atol=1e-3)
    assert found[5:, :, AGAINST].min() > 0.2


def test_a_rare_weight_that_two_clients_move_shows_among_larger_common_ones():
    x = honest() * np.where(np.arange(603) < 20, 100, 1)
    x[:2, 50:54] = 60
    found = np.asarray(measure(x))[:, 0]
    assert found[:2, SHARED_RARE].min() > found[2:, SHARED_RARE].max() + 1
    assert found[:2, SHARED_PEAKS].min() < found[2:, SHARED_PEAKS].max()


def test_oddities_ignore_the_rounds_scale_and_are_finite_for_any_rows():
    np.testing.assert_allclose(measure(honest() * 1e-6), measure(honest()), atol=1e-3)
    for x in (0 * honest(), honest()[[0] * 9], honest() * np.logspace(-30, 15, 9, dtype=np.float32)[:, None]):
        assert np.isfinite(pooled(measure(x), spread(np.zeros((1, 2, KINDS))))).all()


def test_no_update_counts_for_more_than_its_cut_length():
    x = honest()
    x[0] *= 1e6
    even = jax.jit(functools.partial(attention, encoder=UNTRAINED, scale=1e-9))(x)
    x[0] *= 2 * np.median(np.linalg.norm(x, axis=1)) / np.linalg.norm(x[0])
    np.testing.assert_allclose(even.update, x.mean(axis=0), atol=1e-4)


@pytest.mark.slow
def test_exposure_catches_an_oddity_that_no_attack_in_fitting_had():
    def marked(seed, kind):
        rng = np.random.default_rng(seed)
        benign = rng.permuted(np.tile(np.arange(9) > 1, (300, 1)), axis=1) | (np.arange(300) % 2 == 0)[:, None]
        features = rng.normal(0, 0.7, (300, 9, WIDTH)).astype(np.float32)
        features[..., [kind, KINDS + kind]] += np.where(benign, 0, 4)[..., None]
        return Rounds(features, np.ones_like(benign), benign)

    passes, found = Passes(3, 10.0, 0.5, "median_lower"), []
    for share in (0, 0.6):
        vary = functools.partial(made_odd, share=share)
        weights, _ = train_encoder(marked(0, LONG), marked(1, LONG), passes, False, GeneralFitting(), int, vary)
        found.append(detection(weights, marked(2, PEAKED), passes))
    assert found[0]["recall"] < 0.5 < 0.8 < found[1]["recall"]
    assert found[1]["honest_kept"] > 0.9


def test_each_form_refuses_the_others_encoder():
    paper, neither = (Encoder(initial_weights(9, shared, np.random.default_rng(0))) for shared in (True, False))
    for rule, encoder in (
        (attention, paper),
        (attention, neither),
        (attention_paper, UNTRAINED),
        (attention_paper, neither),
    ):
        with pytest.raises(InputError, match="was fitted for"):
            jax.eval_shape(functools.partial(rule, encoder=encoder), honest())


def test_both_names_select_one_rule_whose_cells_keep_their_names():
    new, old = (load_study({"aggregator": name}).cells[0] for name in ("attention", "attention_general"))
    assert new.identity == old.identity
    assert (new.identity["aggregator"]["name"], new.identity["aggregator"]["revision"]) == ("attention_general", 2)
    assert (new.labels["aggregator"], old.labels["aggregator"]) == ("attention", "attention_general")
    assert fljax.aggregators.attention_general is attention
