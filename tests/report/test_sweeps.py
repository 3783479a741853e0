import numpy as np
import pandas as pd
import pytest

from fljax import report
from fljax.errors import InputError
from fljax.report.tables.sweeps import sweep_tables
from tests.report.studies import cells, check, study, sweep

NAN = float("nan")
FRACTION = "attackers.fraction"
RESULTS = {
    "fedavg": {"none": [0.9], "x": [0.86, 0.5, 0.1], "y": [0.85, 0.85, 0.84]},
    "krum": {"none": [0.8], "x": [0.8, 0.8, "diverged"], "y": [0.8, None, 0.7]},
    "median": {"none": [0.88], "x": [0.87, 0.7, 0.86], "y": [0.87, 0.86, "incomplete"]},
}
SWEEP = study(*sweep(RESULTS), axes=[FRACTION])


def points(figure):
    """The markers of each panel and rule."""
    return {
        (axes.get_title(), line.get_label()): [
            (x, round(y, 6)) for x, y in line.get_xydata()[line.get_markevery()] if not np.isnan(y)
        ]
        for axes in figure.axes
        for line in axes.lines
    }


def test_curves_start_from_the_clean_cell_and_have_no_point_where_nothing_ran():
    drawn = points(report.figure(SWEEP, "along_axis"))
    assert {panel for panel, _ in drawn} == {"x", "y"}
    assert drawn["x", "FedAvg"] == [(0, 90), (0.1, 86), (0.2, 50), (0.4, 10)]
    assert drawn["y", "Krum"] == [(0, 80), (0.1, 80), (0.4, 70)]
    assert drawn["y", "Median"] == [(0, 88), (0.1, 87), (0.2, 86)]


def test_what_lacks_an_axis_gets_no_points_along_it():
    frames = [cells({"a": [value]}, attack="x", tau=tau) for tau, value in [(0.01, 0.2), (0.1, 0.3), (1, 0.4)]]
    figure = report.figure(
        study(*frames, cells({"b": [0.6]}, attack="x"), cells({"b": [0.9]}), axes=["tau"]), "along_axis"
    )
    [axes] = figure.axes
    assert points(figure) == {("x", "a"): list(zip(np.log([0.01, 0.1, 1]), [20, 30, 40], strict=True)), ("x", "b"): []}
    assert (axes.lines[1].get_ydata().tolist(), axes.get_xlabel()) == ([60] * 3, "tau (log scale)")


def test_clean_cells_at_another_fraction_start_no_curve():
    frames = [cells({"a": [v]}, attack=a, **{FRACTION: x}) for a, x, v in [("none", 0.1, 0.9), ("x", 0.2, 0.5)]]
    assert points(
        report.figure(study(*frames, cells({"a": [0.4]}, attack="x", **{FRACTION: 0.3}), axes=[FRACTION]), "along_axis")
    ) == {("x", "a"): [(0.2, 50), (0.3, 40)]}


def test_breakdown_points():
    [(_, shown)] = sweep_tables(SWEEP)[0].parts
    assert shown.to_dict("index") == {
        "fedavg": {"x": "0.1", "y": "0.2", "worst attack": "0.1"},
        "krum": {"x": "none", "y": "none", "worst attack": "none"},
        "median": {"x": "0.4 (not at 0.2)", "y": "0.2 (no result at 0.4)", "worst attack": "0.1 (no result at 0.4)"},
    }
    lenient = report.breakdown_points(report.facets(SWEEP, [FRACTION])[0].cells, tolerance=0.1)
    check(lenient[lenient["aggregator"] == "krum"], value=[0.2, 0.1, 0.2])


def test_a_breakdown_point_needs_clean_fedavg(tmp_path, drawn):
    data = study(*sweep({"krum": RESULTS["krum"]}), axes=[FRACTION])
    assert "There are no breakdown points" in report.write_report(data, tmp_path).read_text("utf-8")
    with pytest.raises(InputError, match="fedavg"):
        report.breakdown_points(data.cells)


def test_a_heat_map_of_each_rules_worst_case():
    lower = {"fedavg": {"none": [0.7], "x": [0.6, 0.3, None], "y": [0.5, 0.4, None]}}
    data = study(*sweep(RESULTS, alpha=1), *sweep(lower, alpha=0.1), axes=[FRACTION, "alpha"])
    fedavg, _, median, _ = report.figure(data, "worst_by_axes").axes
    np.testing.assert_allclose(fedavg.images[0].get_array().filled(NAN), [[90, 85, 50, 10], [70, 50, 30, NAN]])
    assert [text.get_text() for text in median.texts] == ["88.0", "87.0", "70.0", "86.0 ?1", *[""] * 4]
    table = sweep_tables(data)[1].numbers.query("aggregator == 'fedavg' and alpha == 1")
    check(table, attack=["none", "y", "x", "x"], mean=[0.9, 0.85, 0.5, 0.1])


def test_tuning_lists_its_choices_and_warns(tmp_path, drawn):
    choices = pd.DataFrame(
        {"aggregator": ["a", "b", "c"], "value": [0.1, 0.05, 0.1], "at_edge": [True, False, True]}
    ).assign(dataset="mnist", model="mlp", key="clients.lr", val_accuracy=0.75, complete=[True, False, True])
    choices["candidates"] = [[0.01, 0.05, 0.1]] * 3
    data = study(cells({"a": [0.5], "b": [0.6], "c": [0.7]}), tuning=choices)
    [(caption, table)] = report.headline(data)
    assert len(table) == 3
    for text in (caption, report.write_report(data, tmp_path).read_text("utf-8")):
        assert "clients.lr was chosen at the edge of its range (0.1 for a, c)" in text
        assert "provisional for b:" in text
    assert (
        "| a | clients.lr | 0.1 (at the edge) | 0.01, 0.05, 0.1 | 75.0 |" in (tmp_path / "tables/tuning.md").read_text()
    )


def test_a_running_study_is_marked_everywhere(tmp_path, drawn):
    data = study(cells({"a": [0.8], "b": [0.6], "c": ["incomplete"]}, attack="x"))
    data.cells.loc[1:, ["status", "rounds", "accuracy"]] = [["incomplete", 3, NAN], ["incomplete", 0, NAN]]
    data.rounds = data.rounds[(data.rounds["aggregator"] == "a") | (data.rounds["round"] < 4)]
    page, mark = report.write_report(data, tmp_path).read_text("utf-8"), "no result yet for 2 of 3 cells"
    assert f"{mark}. 1 of them began, and the furthest reached round 3." in page
    assert mark in report.headline(data)[0][0]
    assert all(mark in (tmp_path / f"tables/{name}.tex").read_text() for name in ("accuracy", "ranks", "worst_case"))
    assert all(mark in figure.get_suptitle() for figure in drawn.values())
    assert [line.get_xydata().tolist() for line in drawn["unfinished"].axes[0].lines] == [[[2, 30]]]


def test_each_figure_is_one_call(tmp_path, drawn):
    report.write_report(SWEEP, tmp_path)
    assert report.figure(SWEEP, "heat_map_2").get_suptitle() == drawn["heat_map_2"].get_suptitle()
    assert report.figure(SWEEP, "heat_map")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="Did you mean 'heat_map'"):
        report.figure(SWEEP, "heatmap")
    with pytest.raises(InputError, match="nothing to draw"):
        report.figure(SWEEP, "asr")
