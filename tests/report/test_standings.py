import numpy as np
import pandas as pd
import pytest

from fljax.report import standings
from fljax.report.tables.standings import standings_table, verdict

ACCURACY = {
    "oracle": {"none": [0.9, 0.8], "ipm": [0.9, 0.8], "badnets": [0.9, 0.8], "dba": [0.9, 0.8]},
    "steady": {"none": [0.85, 0.77], "ipm": [0.8, 0.7], "badnets": [0.85, 0.77], "dba": [0.85, 0.77]},
    "fragile": {"none": [0.9, 0.8], "ipm": [None, 0.3], "badnets": [0.9, 0.8], "dba": [0.9, 0.8]},
}
ASR = {"badnets": [0.2, 0.4], "dba": [0.0, 0.2]}


def cells():
    rows = [
        (rule, attack, seed, "done" if value else "diverged", value, ASR.get(attack, [None] * 2)[seed])
        for rule, attacks in ACCURACY.items()
        for attack, values in attacks.items()
        for seed, value in enumerate(values)
    ]
    table = pd.DataFrame(rows, columns=["aggregator", "attack", "seed", "status", "accuracy", "asr"])
    fpr = np.where((table["aggregator"] == "steady") & (table["attack"] != "none"), 0.25, np.nan)
    return table.assign(dataset="d", model="m", num_classes=10, fpr=fpr, reference=table["aggregator"] == "oracle")


def test_known_answers():
    table = standings(cells()).set_index("aggregator")
    assert table["rank"].fillna(0).to_dict() == {"steady": 1, "fragile": 2, "oracle": 0}
    steady = table.loc["steady", ["mean", "clean_cost", "clean_cost_margin", "asr", "fpr"]]
    assert steady.tolist() == pytest.approx([0.75, 0.04, 0.12706, 0.2, 0.25], abs=1e-5)
    fragile = table.loc["fragile", ["mean", "behind", "behind_margin", "clean_cost", "diverged"]]
    assert fragile.tolist() == pytest.approx([0.2, 0.55, 12.7062 * 0.15, 0, 1], abs=1e-4)
    assert np.isnan(table.loc["fragile", "fpr"])


def test_no_printed_interval_leaves_its_range():
    [(_, text)] = standings_table(standings(cells()), cells()).parts
    assert text.loc["fragile", ["worst case", "behind the first"]].tolist() == [
        "20.0 [0.0, 100.0]",
        "+55.0 [-100.0, +100.0]",
    ]


def test_a_rule_whose_cells_all_failed_is_listed_without_a_rank():
    broken = cells().query("aggregator == 'steady'").assign(aggregator="broken", status="failed", accuracy=np.nan)
    table = standings(pd.concat([cells(), broken], ignore_index=True)).set_index("aggregator")
    assert table.loc["broken", "failed"] == 8
    assert table["rank"].dropna().to_dict() == {"steady": 1, "fragile": 2}


def test_each_task_has_its_own_attacks():
    other = cells().query("attack != 'ipm'").replace({"attack": {"dba": "word_trigger"}, "dataset": {"d": "text"}})
    table = standings(pd.concat([cells(), other], ignore_index=True)).set_index("aggregator")
    assert table.loc[["steady", "fragile"], "mean"].tolist() == pytest.approx([(0.75 + 0.81) / 2, (0.2 + 0.85) / 2])
    assert table["runs"].tolist() == [4] * 3


def test_rules_are_also_ranked_by_their_worst_backdoor():
    given = cells().assign(asr_unattacked=lambda own: own["attack"].map({"badnets": 0.01, "dba": 0.05}))
    given["server_data"] = given["aggregator"] == "steady"
    lost = given.eval("aggregator == 'steady' and attack == 'dba' and seed == 1")
    given.loc[lost, ["status", "asr"]] = "diverged", None
    numbers = standings(given)
    table = numbers.set_index("aggregator")
    assert table["asr_rank"].dropna().to_dict() == {"steady": 2, "fragile": 1}
    assert table.loc[["steady", "fragile"], "worst_backdoor"].tolist() == ["dba", "badnets"]
    figures = table.loc[["steady", "fragile"], ["worst_asr", "worst_asr_floor"]]
    np.testing.assert_allclose(figures, [[0.5, 0.05], [0.3, 0.01]])
    [(_, text)] = standings_table(numbers, given).parts
    assert text["server data"].tolist() == ["yes", "", ""]
    assert verdict(next(numbers.itertuples()), 2) == (
        "steady ranks 1 of 2 by worst-case accuracy, with 47.5%. dba hurts it most. "
        "It ranks 2 by worst-case ASR, with 50.0%. The backdoor that does best against it is dba."
    )
