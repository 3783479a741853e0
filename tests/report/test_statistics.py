import numpy as np
import pandas as pd
import pytest

from fljax import report
from fljax.errors import InputError
from fljax.report.statistics.curves import by_round, learning_curves
from fljax.report.statistics.pairing import pair
from tests.report.studies import cells, check, join, study

NAN = float("nan")
THREE_TASKS = join(
    cells({"a": [0.9], "b": [0.8], "c": [0.7]}),
    cells({"a": [0.6], "b": [0.6], "c": [0.5]}, model="cnn"),
    cells({"a": [0.3], "b": [0.4], "c": [0.6]}, dataset="svhn"),
)


def test_macro_means_and_their_deviation_across_tasks():
    check(report.macro_means(THREE_TASKS), mean=[0.6] * 3, sd=[0.3, 0.2, 0.1], margin=[NAN] * 3, tasks=[3] * 3)


def test_every_task_weighs_the_same():
    check(report.macro_means(join(cells({"a": [0.9, 0.9, 0.9]}), cells({"a": [0.1]}, model="cnn"))), mean=[0.5])


def test_ties_share_ranks_and_wins():
    check(report.mean_ranks(THREE_TASKS), rank=[5.5 / 3, 5.5 / 3, 7 / 3], wins=[1.5, 0.5, 1])
    five = cells({"a": [0.1, 0.5], "b": [0.1, 0.5], "c": [0.3, 0.5], "d": ["diverged"] * 2, "e": [0.9, "diverged"]})
    assert report.mean_ranks(five)["rank"].sum() == 15


def test_a_diverged_cell_scores_chance_and_ranks_below_a_worse_score():
    table = cells({"a": ["diverged"], "b": [0.01]}, num_classes=4)
    check(report.macro_means(table), mean=[0.25, 0.01], diverged=[1, 0])
    check(report.mean_ranks(table), rank=[2, 1], wins=[0, 1])
    check(report.pairwise(table), probability=[0, 1], wins=[0, 1])
    check(report.worst_case(table.assign(attack="x")), aggregator=["b", "a"])
    check(report.mean_ranks(cells({"a": ["diverged"], "b": ["diverged"]})), rank=[1.5, 1.5], wins=[0, 0])
    with pytest.raises(InputError, match="num_classes"):
        report.macro_means(table.drop(columns="num_classes"))


@pytest.mark.parametrize("last", [["failed"], ["incomplete"], []])
def test_a_cell_without_a_result_drops_its_task_and_seed_from_every_rule(last):
    table = cells({"a": [0.8, 0.6, 0.1], "b": [0.5, 0.3, *last]})
    check(report.macro_means(table), mean=[0.7, 0.4], runs=[2, 2], dropped=[1, 0])
    check(report.task_means(table), mean=[0.5, 0.4], margin=[0.8957, 1.2706])


def test_a_rule_with_no_result_does_not_empty_the_table():
    check(report.macro_means(cells({"a": [0.8], "b": ["failed"]})), mean=[0.8, NAN], failed=[0, 1])


def test_a_reference_is_shown_but_not_ranked():
    table = cells({"oracle": [0.9], "a": [0.5], "b": [0.6]}, attack="x")
    check(report.macro_means(table), mean=[0.9, 0.5, 0.6])
    check(report.mean_ranks(table), aggregator=["a", "b"], rank=[2, 1])
    check(report.worst_case(table), aggregator=["b", "a", "oracle"], rank=[1, 2, NAN])
    check(report.pairwise(table), other=["b", "a"])
    check(report.pairwise(table, "oracle"), mean=[-0.4, -0.3])


def test_the_change_under_attack_is_matched_by_seed():
    clean = cells({"a": [0.9, 0.5, 0.7]}, attack="baseline", clean=True)
    table = join(clean, cells({"a": [0.8, 0.4, "failed"]}, attack="x", clean=False))
    check(report.attack_change(table), attack=["x"], mean=[-0.1], margin=[0], runs=[2])


def test_pairwise_differences_are_paired_and_counted():
    against_b = report.pairwise(THREE_TASKS, "b")
    check(against_b, mean=[0, 0], wins=[1, 1], ties=[1, 0], losses=[1, 2], probability=[0.5, 1 / 3])
    paired = report.pairwise(cells({"a": [0.90, 0.52, 0.24], "b": [0.8, 0.4, 0.1]}))
    check(paired, mean=[0.12, -0.12], margin=[0.0497] * 2, probability=[1, 0])


def test_ranks_by_part_and_without_it():
    check(report.ranks_by(THREE_TASKS, "dataset"), rank=[1.25, 1.75, 3, 3, 2, 1], dataset=["mnist"] * 3 + ["svhn"] * 3)
    check(report.ranks_by(THREE_TASKS, "model"), rank=[2, 2, 2, 1.5, 1.5, 3])
    check(report.leave_one_out(THREE_TASKS, "dataset"), rank=[3, 2, 1, 1.25, 1.75, 3])
    check(report.leave_one_out(THREE_TASKS, "model"), rank=[1.5, 1.5, 3, 2, 2, 2], without=["mlp"] * 3 + ["cnn"] * 3)


def test_the_worst_attack_is_chosen_for_each_task_not_each_seed():
    table = join(
        cells({"a": [0.0, 0.0], "b": [0.0, 0.0]}),
        cells({"a": [0.2, 0.6], "b": [0.7, 0.7], "c": [0.9, 0.9]}, attack="x"),
        cells({"a": [0.6, 0.4], "b": [0.5, 0.5]}, attack="y"),
        cells({"a": [0.9, 0.9], "b": [0.8, 0.8], "c": [0.9, 0.9]}, attack="x", model="cnn"),
        cells({"a": [0.3, 0.3], "b": [0.6, 0.6]}, attack="y", model="cnn"),
    )
    check(report.worst_case(table), aggregator=["b", "a", "c"], mean=[0.55, 0.35, 0.9], rank=[1, 2, NAN])


def test_other_metrics_leave_diverged_cells_out():
    table = report.beside_accuracy(cells({"a": [0.9, "diverged"]}, ece=0.04, worst_client_accuracy=0.7))
    check(table, accuracy=[0.5], ece=[0.04], worst_client_accuracy=[0.7], diverged=[1])


def test_a_diverged_backdoor_cell_is_no_perfect_defence():
    rates = {"broken": ["diverged"] * 2, "open": [1.0, 0.9], "tight": [0.1, 0.3]}
    clean = cells({"open": [0.01, 0.03]}, metric="asr", ttlr=0.1)
    table = report.backdoor_defences(join(cells(rates, attack="badnets", metric="asr", ttlr=0.4), clean))
    check(table, aggregator=["tight", "open", "broken"], rank=[1, 2, 3], asr=[0.2, 0.95, NAN], ttlr=[0.4, 0.4, NAN])
    check(table, clean_asr=[NAN, 0.02, NAN], clean_ttlr=[NAN, 0.1, NAN], accuracy=[0.5, 0.5, 0.1])
    check(report.backdoor_defences(cells(rates, attack="badnets", metric="ttlr")), ranked_by=["ttlr"] * 3)


def test_an_attack_without_a_trigger_has_an_asr_and_no_clean_baseline():
    clean = cells({"a": [0.02], "b": [0.04]}, metric="asr", ttlr=0.1)
    flip = cells({"a": [0.7], "b": [0.3]}, attack="flip", metric="asr")
    older = cells({"a": [0.5], "b": [0.6]}, attack="badnets", metric="ttlr")
    data = study(clean, flip, older, cells({"a": [0.4], "b": [0.4]}, attack="noise"))
    for frame in (report.facets(data)[0].cells, data.cells):
        table = report.backdoor_defences(frame)
        check(table, attack=["flip"] * 2 + ["badnets"] * 2, aggregator=["b", "a", "a", "b"], rank=[1, 2, 1, 2])
        check(table, asr=[0.3, 0.7, NAN, NAN], clean_asr=[NAN, NAN, 0.02, 0.04], ranked_by=["asr"] * 2 + ["ttlr"] * 2)
    ((_, table),) = report.headline(data)
    assert table.iloc[:, 4:].to_dict("list") == {"flip ASR": ["70.0", "30.0"], "badnets TTLR": ["50.0", "60.0"]}


def test_attacker_weight_and_rounds_over_f():
    # Rounds 1 to 4 have 0, 1, 2 and 3 attackers, who win 0, 0.1, 0.2 and 0.3.
    data = study(cells({"a": [0.5], "median": [0.5], "b": ["incomplete"]}, attack="x"))
    data.rounds.loc[data.rounds["aggregator"] == "median", "attacker_weight"] = NAN
    table = report.attacker_exposure(data.cells.assign(f=[1, 2, 1]), data.rounds)
    check(table, attacker_weight=[0.2, NAN, NAN], over_f=[0.5, 0.25, NAN])


def test_the_ranking_on_original_tasks():
    table = THREE_TASKS.copy()
    table.loc[[0, 8], "provenance"] = ["rerun", "summary_only"]
    check(report.provenance_ledger(table), original=[2, 3, 2], rerun=[1, 0, 0], summary_only=[0, 0, 1])
    check(report.original_ranks(table), rank=[1.5, 1.5, 3], tasks=[1] * 3)


def test_a_learning_curve_ends_at_the_tables_value():
    data = study(cells({"a": [0.80, 0.82, 0.84], "b": [0.4, 0.4, "diverged"]}))
    table = report.facets(data)[0].cells
    curves = learning_curves(table, "none", pair(table)["none"], by_round(data.rounds, "accuracy"))
    check(curves["a"].reset_index(), round=[2, 4], mean=[0.41, 0.82], margin=[0.0248, 0.0497])
    check(curves["b"], mean=[0.5 / 3, 0.3])


def test_an_axis_is_never_averaged_away():
    with pytest.raises(InputError, match="facets"):
        report.macro_means(join(cells({"a": [0.1]}, alpha=1), cells({"a": [0.9]}, alpha=2)))


def facet_means(*frames, axes):
    return {f.name: report.macro_means(f.cells)["mean"].tolist() for f in report.facets(study(*frames, axes=axes))}


def test_a_cell_outside_an_axis_is_in_every_facet():
    frames = [cells({"a": [0.9]}), *(cells({"a": [v]}, attack="x", scale=s) for s, v in [(1, 0.5), ("big", 0.25)])]
    frames += [cells({"a": [v]}, attack="y", std=s) for s, v in [(0.5, 0.75), (2, 0.125)]]
    assert facet_means(*frames, axes=["scale", "std"]) == {
        "scale = 1, std = 0.5": [0.9, 0.5, 0.75],
        "scale = 1, std = 2": [0.9, 0.5, 0.125],
        "scale = big, std = 0.5": [0.9, 0.25, 0.75],
        "scale = big, std = 2": [0.9, 0.25, 0.125],
    }


@pytest.mark.parametrize(("axis", "second"), [("attackers.fraction", [0.9, 0.25]), ("partition.alpha", [0.25])])
def test_clean_cells_serve_other_values_only_of_an_axis_about_attackers(axis, second):
    frames = [cells({"a": [v]}, attack=a, **{axis: x}) for a, x, v in [("none", 1, 0.9), ("x", 1, 0.5), ("x", 2, 0.25)]]
    assert facet_means(*frames, axes=[axis]) == {f"{axis} = 1": [0.9, 0.5], f"{axis} = 2": second}


def test_a_setting_of_the_task_is_no_facet():
    assert facet_means(cells({"a": [0.25]}, lr=1), cells({"a": [0.75]}, lr=2, model="cnn"), axes=["lr"]) == {"": [0.5]}


def test_cells_that_nothing_tells_apart_are_variants():
    assert facet_means(cells({"a": [0.25]}), cells({"a": [0.75]}), axes=[]) == {
        "variant no. = 1": [0.25],
        "variant no. = 2": [0.75],
    }


def test_the_headline_shows_every_kind_of_cell():
    clean = {"oracle": [0.9] * 3, "a": [0.80, 0.82, 0.84], "b": ["failed"] * 3}
    backdoor = {"oracle": [0.0] * 3, "a": ["diverged"] * 3, "b": [0.25, 0.25, "incomplete"]}
    ((caption, table),) = report.headline(study(cells(clean), cells(backdoor, attack="badnets", metric="asr")))
    expected = [
        ["82.0 ± 5.0", "3 diverged", "3 diverged"],
        ["3 failed", "50.0 ± 0.0 ?1", "25.0 ± 0.0 ?1"],
        ["90.0 ± 0.0", "50.0 ± 0.0", "0.0 ± 0.0"],
    ]
    rules = pd.Index(["a", "b", "oracle (reference)"], name="aggregator")
    assert table.equals(pd.DataFrame(expected, rules, ["none", "badnets", "badnets ASR"]))
    assert "?n: n cells missing" in caption
    assert "lacks that task and seed: 2 cells" in caption


def test_one_seed_is_called_descriptive():
    ((caption, table),) = report.headline(study(cells({"a": [0.8]})))
    assert "descriptive" in caption
    assert np.array_equal(table, [["80.0"]])
