"""Tables and figures that go into a paper unedited."""

import re

import pandas as pd
import pytest

import fljax
from fljax.aggregators import AGGREGATORS, PRE_AGGREGATORS
from fljax.attacks import ATTACKS
from fljax.errors import InputError
from fljax.report import facets, figure
from fljax.report.figures.drawing import rule_styles
from fljax.report.names import NAMES, proper
from fljax.report.statistics.final import leaders
from fljax.report.tables.final import accuracy_tables
from fljax.report.tables.formats import to_latex
from tests import tiny
from tests.report.studies import cells, study

CLOSE = {"median": [0.80, 0.60, 0.70], "trimmed_mean": [0.78, 0.63, 0.68], "krum": [0.79, 0.59, 0.69]}
"""Krum is a point behind the median under every seed, and the trimmed mean is sometimes ahead."""


def latex(*frames):
    return {table.name: to_latex(table) for table in accuracy_tables(facets(study(*frames)))}


def test_ties_are_those_of_paired_seeds_and_a_reference_does_not_compete():
    assert leaders(cells(CLOSE | {"oracle": [0.9] * 3})) == {"none": ["median", "trimmed_mean"]}
    assert leaders(cells({"a": [0.5], "b": [0.6], "c": [0.6]})) == {"none": ["b", "c"]}
    assert leaders(cells({"a": [0.1, "diverged"], "b": [0.5, 0.6], "c": [0.7, 0.8]}, metric="asr"), "asr") == {
        "none": ["b"]
    }


def test_a_table_has_a_label_bold_leaders_proper_names_and_a_true_minus():
    worse = {rule: [value - 0.1 for value in values] for rule, values in CLOSE.items()}
    tables = latex(cells(CLOSE), cells(worse, attack="alie"))
    assert r"\label{tab:accuracy}" in tables["accuracy"] and "Aggregator & No attack & ALIE" in tables["accuracy"]
    for name in "accuracy", "worst_case":
        assert re.findall(r"^(\w[\w ]*) &.*textbf", tables[name], re.M) == ["Median", "Trimmed Mean"]
    assert "Krum & $-$10.0" in tables["attack_change"]


def test_a_caption_mentions_only_what_its_table_has():
    plain = latex(cells({"median": [0.8], "krum": [0.7]}))["accuracy"]
    assert not re.search("ASR|TTLR|diverged|interval|tasks|significant|nattacked", plain)
    full = latex(cells({"median": [0.8, 0.7], "krum": [0.7, "diverged"]}, attack="badnets", asr=0.4, ttlr=0.5))[
        "accuracy"
    ]
    assert all(word in full for word in ("ASR is", "diverged cell", "interval over seeds", "significant"))


def test_every_built_in_has_a_proper_name_and_a_users_label_stays():
    assert {name for own in (*AGGREGATORS, *PRE_AGGREGATORS, *ATTACKS) for name in (own.name, *own.aliases)} <= set(
        NAMES
    )
    assert proper("multi_krum(pre=arc+nnm, f=3)") == "Multi-Krum(pre=ARC+NNM, f=3)"
    assert proper("badnets+evade ASR") == "BadNets+Evade ASR"
    assert [proper(label) for label in ("my median", "median_2", "krum again")] == [
        "my median",
        "median_2",
        "krum again",
    ]


def test_curves_differ_without_their_colours():
    styles = rule_styles(cells({str(rule): [0.5] for rule in range(28)}).assign(reference=False)).values()
    assert len({(style["marker"], style["linestyle"]) for style in styles}) == 28


def test_one_panel_of_a_figure():
    data = study(cells(CLOSE), cells(CLOSE, attack="alie"))
    for panel in "alie", "ALIE", 2:
        shown = figure(data, "learning", panel)
        assert [axes.get_title() for axes in shown.axes] == ["ALIE"] and shown.get_figwidth() == 3.5
        assert [text.get_text() for text in shown.legends[0].get_texts()] == ["Median", "Trimmed Mean", "Krum"]
    with pytest.raises(InputError, match="no panel 3"):
        figure(data, "learning", 3)


def test_any_rules_clients_by_round(tmp_path):
    results = fljax.run(tiny.study(aggregator="median", attack="sign_flip"), tmp_path)
    cell, clients = results.cells["cell"][0], results.clients
    [image] = results.client_figure(cell, "update_norm").axes[0].images
    assert sorted(pd.Series(image.get_array().compressed())) == pytest.approx(sorted(clients["update_norm"]))
    with pytest.raises(InputError, match=r"no values of 'weight'.*update_norm"):
        results.client_figure(cell)
