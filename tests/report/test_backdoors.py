import numpy as np
import pandas as pd
import pytest

from fljax import report
from fljax.report.tables.backdoors import backdoor_tables
from fljax.report.tables.metrics import detection_table, metric_tables
from tests.report.studies import cells, check, study

NAN = float("nan")
WINDOW = dict(attack="badnets", attack_start=2, attack_stop=3, eval_every=2, lifespan_threshold=0.5)


def lasting(lifespans, **more):
    """A study from `{rule: [each seed's lifespan]}`. A negative one is censored at its absolute value."""
    frame = cells(lifespans, metric="lifespan", asr=0.8, peak_asr=0.9, **WINDOW | more)
    return study(frame.assign(lifespan=frame["lifespan"].abs(), lifespan_censored=frame["lifespan"] < 0))


def printed(tables):
    return {table.name: table.parts for table in tables if table.parts}


def test_a_censored_lifespan_is_a_bound_and_never_a_number():
    data = lasting({"a": [2, 6, -40], "b": [2, -40, -40], "c": [4, -40, "diverged"], "d": [0, 0, "incomplete"]})
    table = report.lifespans(report.facets(data)[0].cells, data.rounds)
    check(table, median=[6, 40, 22, 0], at_least=[False, True, True, False], censored=[1, 2, 1, 0])
    [(subtitle, shown)] = printed(backdoor_tables(data, report.facets(data)))["lifespan"]
    assert shown["median lifespan"].tolist() == ["6", "≥ 40", "≥ 22 †1", "0 ?1"]
    assert shown["each seed"].tolist() == ["2, 6, ≥ 40", "2, ≥ 40, ≥ 40", "4, ≥ 40", "0, 0"]
    assert shown.loc["a"].tolist()[:3] == ["90.0", "40.0 (round 2)", "80.0"]
    assert "stops after round 3, threshold 50%, evaluation interval 2 rounds" in subtitle


def test_a_learned_triggers_asr_stands_beside_that_on_the_unattacked_model():
    learned = cells({"a": [0.9]}, attack="a3fl", metric="asr", asr_unattacked=0.7, peak_asr=0.95)
    data = study(learned, cells({"a": [0.6]}, attack="badnets", metric="asr"))
    [(_, headline)] = report.headline(data)
    assert headline.loc["a"].iloc[2:].to_dict() == {
        "a3fl ASR": "90.0",
        "a3fl ASR, unattacked": "70.0",
        "badnets ASR": "60.0",
    }
    shown = dict(printed(backdoor_tables(data, report.facets(data)))["backdoor"])
    assert shown["a3fl"].loc["a", ["ASR", "ASR, unattacked", "peak ASR"]].tolist() == ["90.0", "70.0", "95.0"]
    assert "ASR, unattacked" not in shown["badnets"]


@pytest.mark.parametrize(("window", "shaded"), [({}, (1, 3)), ({"attack_start": 1, "attack_stop": None}, (0, 4))])
def test_the_rounds_of_attack_are_shaded(window, shaded):
    data = lasting({"a": [1]}, **window)
    [axes] = report.figure(data, "asr").axes
    corners = axes.transData.inverted().transform(axes.patches[0].get_verts())
    assert (corners[:, 0].min(), corners[:, 0].max()) == pytest.approx(shaded)
    assert axes.lines[0].get_xydata().tolist() == [[2, 40], [4, 80]]
    assert len(report.figure(data, "learning").axes[0].patches) == (not window)


def test_an_undefined_rate_is_not_zero_and_costs_other_rules_no_seed():
    rules = cells({"krum": [1.0, 0.5], "fedavg": [0.0, 0.0]}, attack="x", metric="tpr", fpr=0.25)
    facets = report.facets(study(rules, cells({"median": [0.5, "diverged"]}, attack="x")))
    check(report.detection_rates(facets[0].cells), tpr=[0.75, 0, NAN], fpr=[0.25, 0.25, NAN], clean_fpr=[NAN] * 3)
    [(_, shown)] = detection_table(facets).parts
    assert [text.split()[0] for text in shown["TPR"]] == ["75.0", "0.0", "undefined"]
    assert not detection_table(report.facets(study(cells({"median": [0.5]})))).parts


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_pictures_of_a_trigger(channels):
    clean = np.full((2, 5, 5, channels), 9, np.uint8)
    stamped = clean.copy()
    stamped[:, 0, 0] = 7
    kept = {"c1": (clean, stamped)}
    figure = report.figure(study(cells({"a": [0.5], "b": [0.5]}, attack="badnets"), trigger=kept.get), "triggers")
    assert [axes.images[0].get_array()[0, 0].max() for axes in figure.axes] == [9, 7, 9, 7, 255]
    assert [figure.axes[at].get_ylabel() for at in (0, -1)] == ["badnets\nb, seed 1", "at most\n2 of 255"]


def test_a_trigger_in_words_is_shown_where_it_stands(tmp_path, drawn):
    words = [f"w{n}" for n in range(30)]
    shown = [" ".join(words), "age=3 job=x"], [" ".join([*words[:20], "<b>cf", *words[20:]]), "age=9 job=x"]
    data = study(cells({"a": [0.5]}, attack="badnets", metric="asr"), trigger=lambda cell: shown)
    [(_, table)] = printed(backdoor_tables(data, report.facets(data)))["triggers"]
    assert table["with the trigger"].tolist() == [
        "w0 w1 w2 w3 … w16 w17 w18 w19 [<b>cf] w20 w21 w22 w23 … w26 w27 w28 w29",
        "[age=9] job=x",
    ]
    assert "&lt;b&gt;cf" in report.write_report(data, tmp_path).read_text("utf-8")
    assert pd.read_csv(tmp_path / "tables/triggers.csv")["triggered"].tolist() == shown[1]
    assert "triggers" not in drawn


def test_other_metrics_get_a_table_where_they_say_something():
    even = cells({"a": [0.8, "diverged"]}, balanced_accuracy=0.8, macro_f1=0.7, perplexity=12.345)
    tables = printed(metric_tables(report.facets(study(even))))
    assert {name: shown.iat[0, 0] for name, [(_, shown)] in tables.items()} == {
        "macro_f1": "70.0 †1",
        "perplexity": "12.35 †1",
    }
    uneven = cells({"a": [0.8, "diverged"]}, balanced_accuracy=0.6, num_classes=2)
    check(metric_tables(report.facets(study(uneven)))[0].numbers, mean=[0.55])
    check(report.mean_ranks(cells({"a": [0.9], "b": [0.6]}, metric="auc"), "auc"), rank=[1, 2])


def test_uneven_classes_show_their_floor(tmp_path, drawn):
    data, floor = study(cells({"a": [0.8]}, num_classes=2, majority_share=0.76)), "largest class scores 76.0%"
    assert floor in report.headline(data)[0][0]
    assert floor in report.write_report(data, tmp_path).read_text("utf-8")
    assert drawn["learning"].axes[0].lines[-1].get_ydata() == [76, 76]
    assert "largest class" not in report.headline(study(cells({"a": [0.8]}, majority_share=0.1)))[0][0]
