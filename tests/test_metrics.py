import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from fljax import metrics
from tests.reference import cases


@pytest.fixture(params=["jit", pytest.param("plain", marks=pytest.mark.slow)])
def bind(request):
    transform = jax.jit if request.param == "jit" else lambda fn: fn
    return lambda fn, **options: transform(functools.partial(fn, **options))


@pytest.mark.parametrize("case", cases("ece"))
def test_ece(case, bind):
    case.check(bind(metrics.ece, **case.params)(**case.inputs), case.expected["value"])


@pytest.mark.parametrize("case", cases("backdoor_metrics"))
def test_backdoor_metrics(case, bind):
    case.check(bind(metrics.asr, **case.params)(**case.inputs), case.expected["asr"])
    case.check(bind(metrics.ttlr, **case.params)(case.inputs["triggered_predictions"]), case.expected["ttlr"])


@pytest.mark.parametrize("case", cases("weight_entropy"))
def test_weight_entropy(case, bind):
    case.check(bind(metrics.weight_entropy)(**case.inputs), case.expected["value"])


@pytest.mark.parametrize("case", cases("worst_client_accuracy"))
def test_worst_client_accuracy(case, bind):
    one_without_examples = int(case.inputs["client_ids"].max()) + 2
    worst = bind(metrics.worst_client_accuracy, num_clients=one_without_examples)(**case.inputs)
    case.check(worst, case.expected["value"])


def test_a_model_that_ignores_the_trigger_has_no_attack_success():
    labels = np.array([0, 0, 1, 2])
    assert metrics.asr(labels, labels, target_label=0) == 0
    assert metrics.ttlr(labels, target_label=0) == 0.5


def test_ece_of_a_non_finite_output_is_not_a_number():
    assert np.isnan(jax.jit(metrics.ece)(np.array([[0.9, 0.1], [np.nan, np.nan]]), np.array([0, 1])))


def column(values, size=12):
    return st.lists(values, min_size=size, max_size=size).map(np.array)


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@given(column(st.integers(0, 4)), column(st.integers(0, 3)))
def test_balanced_accuracy_and_macro_f1_agree_with_scikit_learn_when_classes_are_absent(predictions, labels):
    balanced = jax.jit(metrics.balanced_accuracy, static_argnames="num_classes")(predictions, labels, num_classes=6)
    f1 = jax.jit(metrics.macro_f1, static_argnames="num_classes")(predictions, labels, num_classes=6)
    assert balanced == pytest.approx(sklearn.balanced_accuracy_score(labels, predictions), abs=1e-6)
    assert f1 == pytest.approx(sklearn.f1_score(labels, predictions, average="macro"), abs=1e-6)


@given(
    column(st.sampled_from([-2.5, -0.0, 0.0, 0.5, 7.0])), column(st.integers(0, 1)).filter(lambda y: 0 < y.mean() < 1)
)
def test_auc_agrees_with_scikit_learn_under_ties(scores, labels):
    assert jax.jit(metrics.auc)(scores, labels) == pytest.approx(sklearn.roc_auc_score(labels, scores), abs=1e-6)


def test_auc_of_more_pairs_than_an_int32_counts():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 200_000)
    scores = np.round(rng.normal(labels), 1).astype(np.float32)
    assert jax.jit(metrics.auc)(scores, labels) == pytest.approx(sklearn.roc_auc_score(labels, scores), abs=1e-5)


@pytest.mark.parametrize(("scores", "labels"), [([0.1, 0.2], [1, 1]), ([0.1, 0.2], [0, 0]), ([np.nan, 0.2], [0, 1])])
def test_auc_is_undefined_without_both_classes_or_with_a_missing_score(scores, labels):
    assert np.isnan(jax.jit(metrics.auc)(np.array(scores), np.array(labels)))


def test_perplexity_agrees_with_scikit_learn_and_skips_padding():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), (2, 4))
    labels = np.array([[0, 2, 1, -1], [1, -1, -1, -1]])
    losses = -np.log(np.take_along_axis(probs, labels[..., None], axis=-1)[..., 0])
    expected = np.exp(sklearn.log_loss(labels[labels >= 0], probs[labels >= 0]))
    assert jax.jit(metrics.perplexity)(losses, labels) == pytest.approx(expected, rel=1e-5)
