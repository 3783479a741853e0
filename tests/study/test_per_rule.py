"""A rule's own settings, candidates, and an axis of attackers that starts at 0."""

import pytest

import fljax
from fljax.study.checks import check_study
from fljax.study.study import load_study
from tests import tiny

SLOW = {"name": "fedavg", "clients.lr": 0.02}


def rates(overrides=None, **study):
    cells = load_study(study, overrides).cells
    return [(cell.labels["aggregator"], cell.settings.clients.lr, *cell.axes.values()) for cell in cells]


def test_a_rules_own_settings_make_no_axis():
    assert rates(matrix={"aggregator": [SLOW, "median"]}) == [("fedavg", 0.02), ("median", 0.05)]
    assert rates(matrix={"aggregator": [SLOW, "fedavg"]}) == [("fedavg(clients.lr=0.02)", 0.02), ("fedavg", 0.05)]
    nested = {"name": "fedavg", "clients": {"lr": 0.02}, "server.optimizer": {"name": "fedavgm", "momentum": 0.5}}
    plain = {"clients": {"lr": 0.02}, "server": {"optimizer": {"name": "fedavgm", "momentum": 0.5}}}
    assert load_study({"aggregator": nested}).cells[0].key == load_study(plain).cells[0].key


def test_they_take_the_place_of_an_axis_and_give_way_to_an_override():
    matrix = {"aggregator": [SLOW, "median"], "clients.lr": [0.1, 0.2]}
    assert rates(matrix=matrix) == [("fedavg", 0.02, None), ("median", 0.1, 0.1), ("median", 0.2, 0.2)]
    assert rates({"clients.lr": 0.3}, aggregator=SLOW) == [("fedavg", 0.3)]
    assert rates(matrix={"aggregator": [SLOW, "median"]}, exclude=[{"clients.lr": 0.02}]) == [("median", 0.05)]


def test_tuned_keys_apply_where_a_rule_has_them_and_leaves_them_open():
    rules = [SLOW, "trimmed_mean", {"name": "trimmed_mean", "trim_ratio": 0.3}]
    study = load_study(
        {"matrix": {"aggregator": rules}, "tune": {"clients": {"lr": [0.1]}, "aggregator.trim_ratio": [0.1, 0.2]}}
    )
    assert study.axes == []
    assert [(cell.labels["aggregator"], cell.tuned) for cell in study.cells] == [
        ("fedavg", {}),
        ("trimmed_mean", {"clients.lr": 0.1, "aggregator.trim_ratio": 0.1}),
        ("trimmed_mean", {"clients.lr": 0.1, "aggregator.trim_ratio": 0.2}),
        ("trimmed_mean(trim_ratio=0.3)", {"clients.lr": 0.1}),
    ]


def test_overrides_narrow_replace_and_remove_candidates():
    study = {"tune": {"clients.lr": [0.1, 0.2], "server.optimizer": ["fedavgm"]}}
    narrowed = load_study(study, {"clients.lr": 0.2})
    assert [cell.tuned for cell in narrowed.cells] == [{"clients.lr": 0.2, "server.optimizer": "fedavgm"}]
    assert len(narrowed.whole.cells) == 2
    assert rates({"tune.clients.lr": [0.3]}, **study) == [("fedavg", 0.3)]
    assert rates({"tune": None}, **study) == [("fedavg", 0.05)]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"aggregator": {"name": "krum", "clients.rl": 1}}, "aggregator: unknown key 'clients.rl'"),
        ({"aggregator": {"name": "krum", "clients.lr": -1}}, "clients.lr: should be greater than 0"),
        ({"aggregator": {"name": "krum", "attackers.fraction": 0.1}}, "not a setting of training"),
        ({"aggregator": {"name": "krum", "clients.total": 30}}, "who holds which examples"),
        ({"tune": ["clients.lr"]}, "tune: must map settings"),
        ({"tune": {"lr": [1]}}, "tune: unknown key 'lr'. Did you mean 'clients.lr'"),
        ({"tune": {"seed": [1, 2]}}, "tune: seed is not a setting of training"),
        ({"tune": {"attack.scale": [1, 2]}}, "not a setting of training"),
        ({"tune": {"aggregator.name": ["krum"]}}, "cannot be tuned"),
        ({"tune": {"aggregator.trim_ratio": [0.1]}}, "no aggregator of this study has that option"),
        ({"tune": {"clients.lr": []}}, "tune: clients.lr has no values"),
        ({"tune": {"clients.lr": [1]}, "matrix": {"clients.lr": [2]}}, "an axis of the matrix too"),
        ({"tune": {"clients.lr": [0.02]}, "matrix": {"aggregator": ["fedavg", SLOW]}}, "cannot be in two rows"),
    ],
)
def test_refused(study, message):
    with pytest.raises(fljax.InputError, match=message):
        load_study(study)


def test_pre_aggregators_always_show_and_so_does_a_chain_that_differs():
    def labels(key, *entries):
        return [cell.labels[key] for cell in load_study({"matrix": {key: entries}}).cells]

    rules = {"name": "trimmed_mean", "pre": ["nnm"]}, {"name": "krum", "pre": ["nnm"], "label": "K"}
    assert labels("aggregator", *rules) == ["trimmed_mean(pre=nnm)", "K"]
    attacks = ({"name": "badnets", "then": then} for then in ("neurotoxin", ["neurotoxin", "sign_flip"]))
    assert labels("attack", *attacks) == ["badnets(then=neurotoxin)", "badnets(then=neurotoxin+sign_flip)"]


@pytest.mark.parametrize(("key", "some"), [("attackers.fraction", 0.4), ("attackers.count", 2)])
def test_no_attackers_is_one_clean_cell(key, some):
    matrix = {"attack": ["sign_flip", "gaussian"], "attack.scale": [1, 2], key: [0, some]}
    study = load_study(tiny.study(matrix=matrix))
    check_study(study, load=True)
    assert [(cell.labels["attack"], *cell.axes.values()) for cell in study.cells] == [
        ("none", None, 0),
        ("sign_flip", 1, some),
        ("sign_flip", 2, some),
        ("gaussian", None, some),
    ]
    assert study.cells[0].id == load_study(tiny.study(), {key: 0}).cells[0].id
    assert load_study(tiny.study(matrix=matrix), {key: 0}).cells[0].settings.clean
    with pytest.raises(fljax.InputError, match="has no attacker"):
        check_study(load_study(tiny.study(attack="sign_flip"), {key: 0}), load=True)
