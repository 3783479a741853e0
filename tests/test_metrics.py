import functools

import jax
import numpy as np
import pytest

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
