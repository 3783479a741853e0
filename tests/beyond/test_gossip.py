"""`topology`, against FedAvg and against gossip written out in NumPy."""

import jax
import networkx as nx
import numpy as np
import pytest

import fljax
from fljax.engine.planning.graphs import graph_of, neighbourhoods
from fljax.engine.stacking import only
from fljax.study.study import load_study
from tests import tiny
from tests.runner.test_recovery import interrupt_in_round


def study(topology, **changes):
    clients = {"total": 8, "per_round": 8} | changes.pop("clients", {})
    return tiny.study(topology=topology, partition="iid", clients=clients, **changes)


def nodes_by_round(made, rounds):
    """The nodes' models before the first round and after each, and the last state and diagnostics."""
    state = made.init()
    models = [np.asarray(state.clients["own_models"])]
    for number in range(1, rounds + 1):
        state, diagnostics = made.round(state, only(made.plans(number, number)))
        models.append(np.asarray(state.clients["own_models"]))
    return models, state, diagnostics


@pytest.mark.parametrize(("rule", "attack"), [("fedavg", "none"), ("trimmed_mean", "sign_flip")])
def test_the_complete_graph_is_the_server(rule, attack, tmp_path):
    """All clients have 47 examples, and so equal weights."""
    settings = {"aggregator": rule, "attack": attack, "rounds": 3}
    cells = fljax.run(study(None, **settings), tmp_path, topology=["none", "complete"]).cells
    assert cells["loss"][1] == pytest.approx(cells["loss"][0], rel=1e-4)
    assert cells["consensus_distance"][1] < 1e-10 and cells["worst_node_accuracy"][1] == pytest.approx(
        cells["accuracy"][0]
    )


@fljax.aggregator(flat=True, version=1)
def alone(updates):
    return 0 * updates[0]


def trained_once(topology, **changes):
    """What each node has trained in round 1, before it gossips."""
    return nodes_by_round(fljax.federation(study(topology, **changes | {"aggregator": alone})), 1)[0][1]


def test_the_mean_mixes_by_metropolis_weights_on_a_users_graph():
    graph = nx.lollipop_graph(4, 4)
    mixing = np.zeros((8, 8))
    for a, b in graph.edges:
        mixing[a, b] = mixing[b, a] = 1 / (1 + max(graph.degree[a], graph.degree[b]))
    mixing += np.diag(1 - mixing.sum(axis=1))
    made = fljax.federation(study(graph))
    (_, mixed), state, _ = nodes_by_round(made, 1)
    np.testing.assert_allclose(mixed, mixing @ trained_once(graph), atol=1e-6)
    np.testing.assert_allclose(state.model, mixed.mean(axis=0), atol=1e-6)
    honest, measured = mixed[made.splits.honest], made.evaluate(state)
    assert measured["consensus_distance"] == pytest.approx(np.square(honest - honest.mean(0)).sum(1).mean(), rel=1e-4)
    server = fljax.federation(study(None))
    each = [server.evaluate(server.init()._replace(model=model))["accuracy"] for model in honest]
    assert (measured["accuracy"], measured["worst_node_accuracy"]) == pytest.approx((np.mean(each), np.min(each)))


def test_clipping_and_monna_turn_about_the_nodes_own_model():
    trained = trained_once("ring")
    left, right = np.roll(trained, 1, 0) - trained, np.roll(trained, -1, 0) - trained
    lengths = np.linalg.norm([left, right], axis=2, keepdims=True)
    clipping = fljax.federation(study("ring", aggregator={"name": "centered_clipping", "tau": 0.01}))
    (_, clipped, _), *_ = nodes_by_round(clipping, 2)
    np.testing.assert_allclose(clipped, trained + 0.01 * (left / lengths[0] + right / lengths[1]) / 3, atol=1e-6)
    nearest = nodes_by_round(fljax.federation(study("ring", aggregator="monna")), 1)[0][1]
    np.testing.assert_allclose(nearest, trained + np.where(lengths[0] < lengths[1], left, right) / 2, atol=1e-6)
    stale = fljax.aggregators.centered_clipping(np.float32([[0], [1]]), state=np.float32([9]), gossip=True, tau=2)
    assert stale.update.tolist() == [0.5]


def test_dissensus_keeps_its_neighbours_from_mixing():
    made = fljax.federation(study("ring", attack="dissensus", attackers={"count": 1}))
    trained, mixed = trained_once("ring"), nodes_by_round(made, 1)[0][1]
    [attacker] = np.flatnonzero(~made.splits.honest)
    beside, far = [(attacker + 1) % 8, attacker - 1], (attacker + 4) % 8
    np.testing.assert_allclose(mixed[beside], trained[beside], atol=1e-6)
    np.testing.assert_allclose(mixed[far], trained[[far - 1, far, (far + 1) % 8]].mean(axis=0), atol=1e-6)


def test_a_users_rule_has_a_state_for_each_node_and_its_records_reach_the_senders():
    @fljax.aggregator(flat=True, init=lambda updates: 0 * updates[0, 0])
    def counting(updates, *, state, num_clients):
        fljax.record("rejected", jax.numpy.linalg.norm(updates, axis=1) > 100)
        return fljax.Aggregate(0 * updates[0], state=state + num_clients)

    attack = {"attack": {"name": "gaussian", "std": 100}, "attackers": {"count": 1}}
    edges = {"edges": [list(edge) for edge in nx.wheel_graph(8).edges]}
    _, state, diagnostics = nodes_by_round(fljax.federation(study(edges, aggregator=counting, **attack)), 2)
    assert [own.tolist() for own in state.stages["rule"]] == [[8] * 7, [16]]
    np.testing.assert_array_equal(diagnostics["rejected"], diagnostics["malicious"])


@pytest.mark.parametrize(("name", "sizes"), [("ring", [3]), ("torus", [5]), ("dumbbell", [6, 7]), ("random", [5])])
def test_the_graphs(name, sizes):
    one, other = load_study(
        tiny.study(topology=name), {"clients": {"total": 12, "per_round": 12}, "seed": [1, 2]}
    ).cells
    found = neighbourhoods(one.settings, np.arange(3))
    assert [own.members.shape[1] for own in found] == sizes
    assert sorted(np.concatenate([own.members[:, 0] for own in found])) == list(range(12))
    same = nx.utils.graphs_equal(*(graph_of(cell.settings, np.arange(3)) for cell in (one, other)))
    assert same == (name != "random")


@pytest.mark.parametrize(
    ("topology", "changes", "message"),
    [
        ({"edges": [[0, 1], [2, 3]]}, {}, "falls into separate parts"),
        ({"edges": [[0, 8]]}, {}, "names the node 8"),
        ("ring", {"attack": "sign_flip", "attackers": {"count": 3}}, "cut the honest nodes into separate parts"),
        ("ring", {"aggregator": "krum"}, "n is node 0 and its neighbours"),
        ("ring", {"aggregator": "fltrust"}, "fltrust needs a server"),
        ("ring", {"clients": {"per_round": 4}}, "per_round below clients.total"),
        ("ring", {"clients": {"algorithm": "scaffold"}}, "'scaffold' needs a server"),
        ("torus", {}, "at least 3 by 3"),
        ("rign", {}, "'ring'"),
    ],
)
def test_refusals(topology, changes, message, tmp_path):
    with pytest.raises(fljax.InputError, match=message):
        fljax.run(study(topology, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_population_that_cannot_fit_is_refused_at_once(tmp_path):
    settings = {"topology": "ring", "model": {"name": "mlp", "hidden": [20_000]}, "clients": {"total": 1500}}
    with pytest.raises(fljax.InputError, match="GB"):
        fljax.run(settings, tmp_path, partition="iid")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"topology": "random", "aggregator": "foolsgold", "attack": {"name": "badnets", "then": "evade"}},
        {"topology": None, "clients": {"private": ["norm"]}, "attack": "blended"},
        {"topology": None, "clients": {"algorithm": "ditto", "per_round": 4}, "attack": "sign_flip"},
    ],
)
def test_cells_resume_to_the_same_bits(changes, tmp_path, monkeypatch):
    settings = study(**changes, model=tiny.Normed, rounds=4, version=1)
    whole = fljax.run(settings, tmp_path / "whole")
    assert whole.errors() == {} and (whole.cells["asr"].isna() | whole.cells["asr_unattacked"].notna()).all()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_round(patch, 3)
        fljax.run(settings, tmp_path / "cut")
    fljax.run(settings, tmp_path / "cut")
    assert tiny.result_bits(tmp_path / "cut") == tiny.result_bits(tmp_path / "whole")
