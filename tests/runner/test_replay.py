"""Replaying cells that an accelerator trained, for which a CPU's cells with an edited provenance stand in."""

import pandas as pd
import pytest

import fljax
from fljax.results import store
from fljax.runner import replay
from tests import tiny


@pytest.mark.parametrize(("round", "shift", "passes"), [(2, 0.01, True), (2, 0.05, False), (6, 0.3, True)])
def test_off_the_cpu_early_rounds_are_compared_within_a_tolerance(
    tmp_path, fljax_cli, monkeypatch, round, shift, passes
):
    out = tmp_path / "out"
    cells = fljax.run(tiny.study_file(tmp_path, rounds=6, execution={"lanes": 3, "devices": 1}), out).cells
    folder = store.Store(out).cell(cells["cell"][0])
    summary, record = folder.summary(), store.read_record(folder.path / store.PROVENANCE)
    record["attempts"][0]["device"] = "NVIDIA H100"
    store.write_record(folder.path / store.PROVENANCE, record)
    rounds = pd.read_csv(folder.path / store.ROUNDS, dtype=str)
    rounds.loc[round - 1, "accuracy"] = str(float(rounds["accuracy"][round - 1]) - shift)
    rounds.to_csv(folder.path / store.ROUNDS, index=False)
    folder.seal(summary)
    lockstep, lanes = replay.Lockstep, []
    monkeypatch.setattr(replay, "Lockstep", lambda own, cells: lanes.append(own.count) or lockstep(own, cells))
    verdict = fljax_cli("verify", out, "--replay")
    assert verdict.returncode == (not passes)
    assert ("1 replayed within 0.02" if passes else "round 2 is the first that differs") in verdict.stdout
    assert lanes == [3]
