"""`on_round` and `quiet`."""

import pandas as pd
import pytest

import fljax
from tests import tiny


def test_each_row_of_the_rounds_arrives_once_and_nothing_is_printed(tmp_path, capfd):
    rows, settings = [], {"attack": "badnets", "start_from": {"rounds": 1}, "clients": {"send": "sign"}}
    study = tiny.study(**settings, matrix={"clients.lr": [0.01, 0.1]})
    results = fljax.run(study, tmp_path, on_round=rows.append, quiet=True)
    assert capfd.readouterr() == ("", "")
    told = pd.DataFrame(rows).sort_values(["clients.lr", "round"], ignore_index=True)
    pd.testing.assert_frame_equal(told, results.rounds, check_dtype=False, check_like=True)
    fljax.run(study, tmp_path, on_round=rows.append)
    assert len(rows) == len(told) and "0 of 2 cells to run" in capfd.readouterr().err


def test_an_error_ends_the_run_and_loses_no_round(tmp_path, rounds_trained):
    def prune(row):
        if row["round"] == 2:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        fljax.run(tiny.study(rounds=6), tmp_path, on_round=prune)
    assert list(fljax.run(tiny.study(rounds=6), tmp_path).cells["status"]) == ["done"]
    assert rounds_trained == [1, 2, 3, 4, 5, 6]


def test_a_candidate_of_tuning_shows_its_validation_figures_alone(tmp_path):
    rows = []
    fljax.run(tiny.study(tune={"clients.lr": [0.01, 0.1]}), tmp_path, on_round=rows.append)
    told = pd.DataFrame(rows)
    assert told["accuracy"].isna().all() and told["val_accuracy"].notna().any()
