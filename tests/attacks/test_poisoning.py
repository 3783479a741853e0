import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax.attacks import badnets, dba, label_flip, neurotoxin
from fljax.errors import InputError


def batch(size=4, side=28):
    return np.zeros((size, side, side, 1), np.float32), np.ones(size, np.int32)


def test_the_poisoned_count_is_exact_for_every_percentage_and_count():
    images, labels = batch(512, 4)
    percents, counts = np.arange(1, 101), np.arange(513)

    def poisoned(fraction, count):
        return jnp.sum(badnets(images, labels, count=count, poison_fraction=fraction)[1] == 0)

    got = jax.jit(lambda: jax.lax.map(lambda p: jax.vmap(poisoned, (None, 0))(p, counts), percents / 100))()
    np.testing.assert_array_equal(got, np.minimum(counts, np.maximum(1, percents[:, None] * counts // 100)))


@pytest.mark.parametrize("attack", [badnets, neurotoxin, dba])
def test_only_the_first_real_examples_are_poisoned(attack):
    images, labels = jax.jit(lambda x, y, count: attack(x, y, count=count, target_label=2))(*batch(16), 10)
    assert labels.tolist() == [2] * 3 + [1] * 13
    np.testing.assert_array_equal(np.any(images, axis=(1, 2, 3)), np.arange(16) < 3)


@pytest.mark.parametrize("attack", [badnets, neurotoxin])
@pytest.mark.parametrize(("space", "colour"), [("pixel", [1, 1]), ("normalized", [0.75, 1.5])])
def test_training_and_evaluation_stamp_the_same_square(attack, space, colour):
    images = np.zeros((1, 6, 7, 2), np.float32)
    options = dict(space=space, pixel_mean=np.array([0.5, 0.5]), pixel_std=np.array([0.25, 1]))
    want = images.copy()
    want[:, 2:, 3:] = colour
    np.testing.assert_array_equal(attack.stamp(images, **options), want)
    np.testing.assert_array_equal(attack(images, np.ones(1, int), **options)[0], want)


@pytest.mark.parametrize("side", [28, 32])
def test_dba_splits_its_trigger_among_four_attackers(side):
    images, labels = batch(1, side)
    options = dict(bar_length=4, gap=2, offset=1)
    bars = jax.jit(jax.vmap(lambda index: dba(images, labels, attacker_index=index, **options)[0]))(np.arange(6))
    want = np.zeros((6, *images.shape))
    for index, (row, column) in enumerate([(1, 1), (1, 7), (4, 1), (4, 7), (1, 1), (1, 7)]):
        want[index, 0, row, column : column + 4] = 1
    np.testing.assert_array_equal(bars, want)
    np.testing.assert_array_equal(dba.stamp(images, **options), want[:4].sum(axis=0))
    assert dba.stamp(images).sum() == 4 * dba.options["bar_length"].default


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        (badnets, dict(trigger_size=29), "trigger_size is 29, but the images are 28×28"),
        (neurotoxin, dict(trigger_size=29), "trigger_size is 29"),
        (dba, dict(bar_length=14, gap=1), "need 3×29 pixels"),
        (badnets, dict(target_label=5), "target_label is 5, but the dataset has 5 classes"),
        (neurotoxin, dict(target_label=5), "target_label is 5"),
        (dba, dict(target_label=5), "target_label is 5"),
        (badnets, dict(poison_fraction=0), "greater than 0"),
        (label_flip, dict(mode="directed"), "target_label is 7"),
        (label_flip, dict(mode="directed", source_label=5, target_label=0), "source_label is 5"),
        (label_flip, dict(mode="directed", target_label=1), "both 1"),
        (label_flip, dict(target_label=3), "mode: directed"),
    ],
)
def test_bad_options_are_refused_while_tracing(attack, options, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda x, y: attack(x, y, num_classes=5, **options), *batch())


def test_reversed_labels_need_no_class_seven():
    assert label_flip(*batch(2), num_classes=3)[1].tolist() == [1, 1]
    assert label_flip(*batch(2), num_classes=2)[1].tolist() == [0, 0]


quiet_mask = jax.jit(lambda update, ratio: neurotoxin.mask(update, keep_ratio=ratio))


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False), min_size=16, max_size=16), st.integers(1, 16)
)
def test_neurotoxin_keeps_what_a_sort_would_and_the_ties(values, kept):
    sizes = np.abs(np.float32(values))
    np.testing.assert_array_equal(quiet_mask(np.float32(values), kept / 16), sizes <= np.sort(sizes)[kept - 1])


def test_neurotoxin_allows_every_coordinate_in_the_first_round():
    chex.assert_trees_all_equal(quiet_mask(np.zeros(16, np.float32), 0.5), np.ones(16, np.float32))


def test_neurotoxin_counts_in_decimals():
    assert jax.jit(lambda g: neurotoxin.mask(g, keep_ratio=0.29))(np.arange(1.0, 101)).sum() == 29
