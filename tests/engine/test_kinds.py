"""The engine on tables, text and next-token prediction, against plain NumPy and scikit-learn."""

import functools
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sklearn

import fljax
from fljax.aggregators.base import AGGREGATORS
from fljax.attacks.base import ATTACKS, Attack
from fljax.clients.algorithms import ALGORITHMS
from fljax.data import DatasetInfo
from fljax.engine import teams
from fljax.engine.objectives import NextToken
from fljax.engine.planning.population import Population, Splits
from fljax.engine.round import Round
from fljax.engine.stages.evaluate import Evaluate
from fljax.engine.stages.evidence import evidence
from fljax.engine.task import Task
from fljax.study.datasets import network_for
from fljax.study.study import load_study
from tests import kinds, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FROM_DATA = {"evidence", "reported_evidence", "root_update", "inspector", "attacker_loss", "defence"}
"""All that a rule or an update attack can ask for that is computed from examples."""


def one_round(federation):
    plan = jax.tree.map(lambda leaf: leaf[0], federation.plans(1, 1))
    return federation.round(federation.init(), plan)


def logits_of(federation, state, inputs):
    return np.asarray(jax.jit(federation.task.forward(state.model))(inputs), np.float64)


def test_the_metrics_of_a_table_are_scikit_learns(tmp_path):
    federation = fljax.federation(kinds.study(tmp_path, "table"))
    state, data = federation.init(), federation.planned.dataset
    logits, got = logits_of(federation, state, data.x_test), federation.evaluate(state)
    expected = {
        "balanced_accuracy": sklearn.balanced_accuracy_score(data.y_test, logits.argmax(1)),
        "macro_f1": sklearn.f1_score(data.y_test, logits.argmax(1), average="macro"),
        "auc": sklearn.roc_auc_score(data.y_test, softmax(logits, axis=1)[:, 1]),
    }
    assert {name: float(got[name]) for name in expected} == pytest.approx(expected, abs=1e-6)
    assert not {"perplexity", "asr"} & set(got)


def test_next_token_metrics_and_evidence_skip_padding_whatever_the_chunk(tmp_path):
    federation = fljax.federation(kinds.study(tmp_path, "next token"))
    federation = replace(federation, task=replace(federation.task, chunk=7))
    state, data = federation.init(), federation.planned.dataset
    population = Population.draw(federation.settings, data)

    def scored(x, y):
        return log_softmax(logits_of(federation, state, x), axis=-1)[y >= 0], y[y >= 0]

    def accuracy(own):
        logs, labels = scored(data.x_train[own], data.y_train[own])
        return np.mean(logs.argmax(1) == labels)

    logs, labels = scored(data.x_test, data.y_test)
    loss = -logs[np.arange(len(labels)), labels].mean()
    expected = {
        "accuracy": np.mean(logs.argmax(1) == labels),
        "loss": loss,
        "perplexity": np.exp(loss),
        "ece": float(fljax.metrics.ece(np.exp(logs), labels)),
        "worst_client_accuracy": min(map(accuracy, population.held_out)),
        "val_accuracy": accuracy(np.concatenate([population.held_out[client] for client in population.honest])),
    }
    assert (data.y_test < 0).any()
    assert jax.tree.map(float, federation.evaluate(state)) == pytest.approx(expected, rel=1e-4)

    found = jax.jit(evidence)(federation.task, federation.splits, state.model[None], np.array([3]))
    assert found.local_accuracy[0] == pytest.approx(accuracy(population.held_out[3]))
    asked = np.asarray(federation.task.questions(population.anchor)[0])
    rows, places = np.arange(len(asked)), (asked >= 0).sum(axis=1) - 1
    whole = logits_of(federation, state, data.x_train[population.anchor])
    np.testing.assert_allclose(found.anchor_probs[0], softmax(whole[rows, places], axis=1), atol=1e-5)
    assert found.anchor_labels.tolist() == data.y_train[population.anchor, places].tolist() and len(set(places)) > 2


def test_a_batchs_loss_weighs_tokens_alike_and_skips_filler_and_flipped_padding():
    logits, labels = np.random.default_rng(0).normal(size=(3, 3, 4)), np.array([[0, 1, 2], [3, -1, -1], [1, 1, 1]])
    logs, loss = log_softmax(logits, axis=-1), jax.jit(NextToken(4).batch_loss)
    real = np.array([True, True, False])
    assert loss(logits, labels, real, 2) == pytest.approx(-logs[[0, 0, 0, 1], [0, 1, 2, 0], [0, 1, 2, 3]].mean())
    assert loss(logits, 3 - labels, real, 2) == pytest.approx(-logs[[0, 0, 0, 1], [0, 1, 2, 0], [3, 2, 1, 0]].mean())


def test_a_next_token_trigger_succeeds_where_its_last_token_is_predicted():
    objective, stamped = NextToken(9), np.array([[5, 6, 7, 8], [7, 8, -1, -1]])
    aims = objective.aims(stamped, 0)
    assert aims.tolist() == [[-1, -1, 8, -1], [8, -1, -1, -1]]
    assert objective.success(np.array([[0, 0, 8, 0], [0, 8, 8, 8]]), aims, stamped)["asr"] == 0.5


def test_evaluation_never_holds_a_test_set_of_logits_over_a_large_vocabulary(tmp_path):
    [cell] = load_study(kinds.study(tmp_path, "next token")).cells
    words = type("Words", (type(cell.source.info.form),), {"vocab_size": 50_000})
    form = jax.tree_util.register_static(words)(**vars(cell.source.info.form))
    info = DatasetInfo((64,), 50_000, 4000, 2000, next_token=True, form=form)
    task = Task.abstract(info, network_for(info, cell.entries["model"], "float32"), None)
    evaluator = Evaluate(Splits.blank(cell.settings, 4000), (None,), (), (None,), 15)
    model = jax.ShapeDtypeStruct((task.net.whole.size,), np.float32)
    memory = (
        jax.jit(lambda *given: teams.stepped(*given).records)
        .lower(evaluator, Round(task, model))
        .compile()
        .memory_analysis()
    )
    assert memory.temp_size_in_bytes < 4 * 2000 * 64 * 50_000 / 50


def test_dirichlet_divides_a_next_token_task_by_topic(tmp_path):
    def purity(partition):
        [cell] = load_study(kinds.study(tmp_path, "next token", partition=partition)).cells
        mix = Population.draw(cell.settings, cell.source.dataset).class_mix(cell.source.dataset)
        return mix.max(axis=1).sum() / mix.sum()

    assert purity({"name": "dirichlet", "alpha": 0.01}) > purity("iid") + 0.2
    data = load_study(kinds.study(tmp_path, "next token")).cells[0].source.dataset
    first_cycle = np.array([text[0] < "v" for text in data.show(data.x_train)])
    assert not set(data.groups[first_cycle]) & set(data.groups[~first_cycle])


def test_val_accuracy_is_of_the_same_honest_clients_with_and_without_an_attack():
    clean, attacked = tiny.federations({}, {"attack": "sign_flip"})[0]
    state, data = clean.init(), tiny.dataset()
    population = Population.draw(clean.settings, data)
    own = np.concatenate([population.held_out[client] for client in population.honest])
    expected = np.mean(logits_of(clean, state, data.x_train[own] / 255).argmax(1) == data.y_train[own])
    assert len(population.honest) == 6
    assert clean.evaluate(state)["val_accuracy"] == attacked.evaluate(state)["val_accuracy"] == pytest.approx(expected)


def test_val_accuracy_is_of_the_validation_part_where_there_is_one():
    arrays = tiny.arrays()
    x_val, y_val = arrays["x_test"][:30] ^ 1, np.random.default_rng(0).integers(0, 4, 30)
    federation = fljax.federation(tiny.study(dataset=fljax.Dataset(**arrays, x_val=x_val, y_val=y_val)))
    state = federation.init()
    expected = np.mean(logits_of(federation, state, x_val / 255).argmax(1) == y_val)
    assert federation.evaluate(state)["val_accuracy"] == pytest.approx(expected)


def asking(registry):
    """The built-ins that ask for something computed from examples. The others see updates alone."""
    updates = [own for own in registry if own.builtin and (registry is AGGREGATORS or isinstance(own, Attack))]
    return [own.name for own in updates if own.needs & FROM_DATA]


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_rule_attack_and_algorithm_that_touches_examples_traces(tmp_path, kind):
    cells = [{"aggregator": rule} for rule in asking(AGGREGATORS)]
    # Named alone, an attack such as `evade` would follow the trigger for images.
    following = {attack.name for attack in ATTACKS if isinstance(attack, Attack) and attack.after}
    attacks = [{"name": "label_flip", "then": name} if name in following else name for name in asking(ATTACKS)]
    cells += [{"attack": attack} for attack in (*attacks, "label_flip")]
    cells += [{"clients.algorithm": algorithm.name} for algorithm in ALGORITHMS]
    for changes in cells:
        federation = fljax.federation(kinds.study(tmp_path, kind), **changes)
        state, _ = jax.eval_shape(functools.partial(one_round, federation))
        chex.assert_shape(state.model, federation.first_model.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "attack"),
    [("table", "feature_trigger"), ("text", "word_trigger"), ("next token", {"name": "word_trigger", "phrase": "avz"})],
)
def test_each_kind_learns_its_task_and_a_backdoor(tmp_path, kind, attack):
    clients = kinds.SIZES["clients"] | {"lr": 0.01, "optimizer": "adam", "epochs": 3}
    study = kinds.study(tmp_path, kind, attack=attack, rounds=25, clients=clients, partition="iid")
    [cell] = fljax.run(study | {"attackers": {"fraction": 0.75}}, tmp_path / "out").cells.itertuples()
    assert cell.accuracy > 0.8 and cell.val_accuracy > 0.7 and cell.asr > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "attack", "harms"), [("fedavg", "adaptive", True), ("zeno", "label_flip", False)])
def test_attacks_and_rules_that_run_models_steer_a_next_token_task(tmp_path, rule, attack, harms):
    federation = fljax.federation(kinds.study(tmp_path, "next token", aggregator=rule, attack=attack))
    state, diagnostics = one_round(federation)
    before, after = (float(federation.evaluate(own)["loss"]) for own in (federation.init(), state))
    assert diagnostics["invalid_rows"] == 0 and (after > before if harms else after < before)
