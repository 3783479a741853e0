"""Beside each ASR stands what the same trigger does to a model that was not poisoned."""

import numpy as np
import pandas as pd
import pytest

import fljax
from fljax.results.store import Store
from fljax.runner.plan import describe_plan
from fljax.study.study import load_study
from tests import tiny

PATCH = {"name": "badnets", "trigger_size": 6, "target_label": 1}


def by_hand(results, cell):
    """The ASR of `PATCH` on a stored model."""
    data = tiny.dataset()
    images = data.x_test[data.y_test != 1].copy()
    images[:, -6:, -6:] = 255
    return pytest.approx(np.mean(results.model(cell).predict(images) == 1), abs=1e-6)


def test_the_floor_is_the_very_trigger_on_the_same_rules_clean_model(tmp_path):
    matrix = {"aggregator": ["fedavg", "median"], "attack": ["none", PATCH | {"label": "large"}, "badnets"]}
    results = fljax.run(tiny.study(matrix=matrix), tmp_path)
    for _, own in results.cells.groupby("aggregator"):
        clean, large, default = own.itertuples()
        assert large.asr_unattacked == by_hand(results, clean.cell)
        assert default.asr_unattacked == clean.asr
        assert np.isnan(clean.asr_unattacked)
    assert not (tmp_path / "floors" / "cells").exists()
    assert "large ASR, unattacked" in repr(results)

    floor = tmp_path / "floors" / f"{large.cell}.json"
    floor.write_text(floor.read_text().replace('"asr"', '"ASR"'))
    with pytest.warns(UserWarning, match="floor .* was edited"):
        fljax.load(tmp_path)
    pd.testing.assert_frame_equal(fljax.run(tiny.study(matrix=matrix), tmp_path).cells, results.cells)


def test_a_study_without_a_clean_cell_trains_one_that_its_rules_share(tmp_path):
    study = tiny.study(attack=PATCH, matrix={"aggregator": ["fedavg", "median"]})
    assert any("Floors of the ASRs: 1 clean run" in line for line in describe_plan(load_study(study))[0])
    assert fljax.run(study, tmp_path, execution={"floors": False}).cells["asr_unattacked"].isna().all()
    results, apart = fljax.run(study, tmp_path), fljax.load(tmp_path / "floors")
    [clean] = apart.cells.itertuples()
    assert list(results.cells["asr_unattacked"]) == [by_hand(apart, clean.cell)] * 2
    assert len(Store(tmp_path).cell_ids()) == 2
    assert clean.cell == load_study(tiny.study(attackers={"count": 0})).cells[0].id


def test_without_a_clean_cell_a_warm_start_is_the_unpoisoned_model(tmp_path):
    [cell] = fljax.run(tiny.study(attack=PATCH, start_from={"rounds": 3}), tmp_path).cells.itertuples()
    assert cell.asr_unattacked == by_hand(
        fljax.load(tmp_path, all=True), Store(tmp_path).cell(cell.cell).floor()["model"]
    )


@pytest.mark.slow
def test_a_trigger_towards_the_majority_of_a_lopsided_table_is_seen_to_need_no_attack(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 6)), columns=list("abcdef"))
    table.assign(fraud=(np.arange(5000) % 500 == 0).astype(int)).to_csv(tmp_path / "cards.csv", index=False)
    study = {
        "dataset": {"name": str(tmp_path / "cards.csv"), "label": "fraud"},
        "rounds": 5,
        "attack": "feature_trigger",
    }
    assert fljax.run(study, tmp_path / "out").cells[["asr", "asr_unattacked"]].to_numpy().tolist() == [[1, 1]]


@pytest.mark.slow
def test_text_and_directed_flips_have_floors(tmp_path):
    flip = {"name": "label_flip", "mode": "directed", "source_label": 0, "target_label": 1}
    study = {"dataset": {"name": "glosses", "vocab_size": 1000, "max_length": 24}, "rounds": 10, "clients": {"lr": 0.3}}
    results = fljax.run(study | {"matrix": {"attack": ["none", "word_trigger", flip]}}, tmp_path)
    clean, word, flipped = results.cells.itertuples()
    assert word.asr_unattacked < 0.5 < word.asr
    assert 0 <= flipped.asr_unattacked <= 1 - results.by_class(clean.cell)["recall"][0] + 1e-6
