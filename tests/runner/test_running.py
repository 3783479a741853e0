"""Running studies, and reading what they store."""

import io
import json

import jax
import numpy as np
import pandas as pd
import pytest

import fljax
from fljax.attacks.base import Attack
from fljax.engine.local import loops
from fljax.runner.allocation import allocate
from fljax.study.entries import KINDS
from fljax.study.execution import Execution
from fljax.study.study import load_study
from tests import tiny

MATRIX = {"aggregator": ["fedavg", "trimmed_mean"], "attack": ["none", "sign_flip", "badnets"], "seed": [1, 2]}


def exported(fljax_cli, *arguments):
    return pd.read_csv(io.StringIO(fljax_cli("export", *arguments).stdout), dtype={"cell": str})


def test_run_status_and_export(tmp_path, fljax_cli):
    path, out = tiny.study_file(tmp_path, matrix=MATRIX | {"partition.alpha": [0.5]}), tmp_path / "out"
    ran = fljax_cli("run", path, "--out", out)
    assert ran.returncode == 0
    assert "trimmed_mean" in ran.stdout
    assert "12 of 12 cells to run on 2 × cpu" in ran.stderr
    assert "left" in ran.stderr
    assert "12 done, 0 running, 0 diverged, 0 failed, 0 missing" in fljax_cli("status", out).stdout
    cells, rounds = exported(fljax_cli, out), exported(fljax_cli, out, "--rounds")
    assert ",".join(cells) == (
        "cell,dataset,model,aggregator,attack,seed,status,provenance,rounds,accuracy,loss,ece,"
        "worst_client_accuracy,asr,ttlr,asr_unattacked,val_accuracy,balanced_accuracy,macro_f1,auc,perplexity,"
        "tpr,fpr,clean_fpr,peak_asr,lifespan,lifespan_censored,partition.alpha"
    )
    assert list(cells["asr"].isna()) == list(cells["attack"] == "sign_flip")
    assert set(cells["provenance"]) == {"original"}
    assert list(rounds["accuracy"].isna()) == [True, False, False] * 12
    assert list(rounds["attacker_weight"].isna()) == list(rounds["aggregator"] == "trimmed_mean")
    assert list(rounds.query("round == 3")["accuracy"]) == list(cells["accuracy"])
    record = json.loads((out / "cells" / cells["cell"][0] / "provenance.json").read_text())
    assert record["data"] == tiny.dataset().digest
    assert {"fljax", "commit", "dirty", "libraries", "device", "execution"} <= record["attempts"][0].keys()
    assert "0 of 12 cells to run" in fljax_cli("run", path, "--out", out).stderr


def test_narrowing_selects_work_and_leaves_the_study(tmp_path):
    study = tiny.study(matrix={"seed": [1, 2, 3]})
    assert list(fljax.run(study, tmp_path, seed=2).cells["status"]) == ["incomplete", "done", "incomplete"]
    assert list(fljax.run(study, tmp_path, seed=3).cells["status"]) == ["incomplete", "done", "done"]
    assert list(fljax.run(study, tmp_path, seed=[3, 4]).cells["seed"]) == [3, 4]


def test_narrowing_does_not_need_the_other_datasets(tmp_path):
    np.savez(tmp_path / "other.npz", **tiny.arrays(seed=1))
    path = tiny.study_file(tmp_path, matrix={"dataset": ["tiny.npz", "other.npz", "svhn"]})
    fljax.run(path, tmp_path / "out", dataset="tiny.npz")
    results = fljax.run(path, tmp_path / "out", dataset="other.npz")
    assert list(results.cells["status"]) == ["done", "done", "incomplete"]
    assert "missing" in repr(results)


def test_an_edited_study_keeps_the_earlier_cells_apart(tmp_path):
    first = fljax.run(tiny.study(), tmp_path).cells
    second = fljax.run(tiny.study(clients={"lr": 0.1}, aggregator="fedavg"), tmp_path).cells
    assert len(second) == 1
    every = fljax.load(tmp_path, all=True)
    assert every.axes == ["clients.lr"]
    assert list(every.cells["clients.lr"]) == [0.05, 0.1]
    assert list(every.cells["loss"]) == [first["loss"][0], second["loss"][0]]


@pytest.mark.parametrize("execution", [{}, {"cells": 3}])
def test_a_failed_cell_stops_no_other_and_is_tried_again(tmp_path, fljax_cli, monkeypatch, execution):
    (tmp_path / "rules.py").write_text(
        "import os, fljax\n@fljax.aggregator(flat=True)\ndef moody(updates):\n"
        f"    return updates.mean(0) + float(os.environ['MOOD'])  # {len(execution)}\n"
    )
    matrix = {"aggregator": ["fedavg", "moody", "median"]}
    path = tiny.study_file(tmp_path, plugins=["rules.py"], matrix=matrix, execution=execution)
    ran = fljax_cli("run", path, "--out", tmp_path / "out")
    assert ran.returncode == 1
    assert "KeyError: 'MOOD'" in ran.stderr
    assert list(fljax.load(tmp_path / "out").cells["status"]) == ["done", "failed", "done"]
    monkeypatch.setenv("MOOD", "0")
    cells = fljax.run(path, tmp_path / "out").cells
    assert list(cells["provenance"]) == ["original", "rerun", "original"]
    assert "Traceback" in (tmp_path / "out/cells" / cells["cell"][1] / "attempts/1/log.txt").read_text()


@pytest.mark.slow
def test_cells_that_share_the_lanes_agree_with_single_ones_and_keep_their_nan(tmp_path, fljax_cli):
    matrix = {"clients.lr": [0.05, 1e20], "aggregator": ["fedavg", "fltrust"], "attack": ["badnets", "label_flip"]}
    path = tiny.study_file(tmp_path, matrix=matrix)
    single = fljax.run(path, tmp_path / "single", execution={"lanes": 1})
    ran = fljax_cli("run", path, "execution.cells=8", "execution.lanes=4", "--out", tmp_path / "shared")
    shared = fljax.load(tmp_path / "shared")
    assert ran.returncode == 0
    assert list(shared.cells["status"]) == ["done"] * 4 + ["diverged"] * 4
    assert shared.cells["accuracy"][4:].isna().all()
    np.testing.assert_allclose(shared.cells["loss"], single.cells["loss"], rtol=1e-4)


def test_running_out_of_memory_halves_the_lanes(tmp_path, fljax_cli, monkeypatch):
    train = loops.device_loop

    def cramped(lanes, *rest):
        if lanes.count > 2:
            jax.numpy.zeros(2**50, np.uint8).block_until_ready()
        return train(lanes, *rest)

    monkeypatch.setattr(loops, "device_loop", cramped)
    ran = fljax_cli("run", tiny.study_file(tmp_path), "execution.lanes=all", "--out", tmp_path / "out")
    assert ran.returncode == 0
    assert "Out of memory with 6 lanes" in ran.stderr
    assert "going on with 2 lanes" in ran.stderr
    assert list(fljax.load(tmp_path / "out").cells["provenance"]) == ["original"]


def test_an_accelerator_takes_as_many_cells_and_lanes_as_fit(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [tiny.Card(80e9)])
    cells = load_study("quickstart", {"model": "cnn2"}).cells
    roomy = allocate(Execution(), cells)
    assert (roomy.cells, allocate(Execution(lanes="all"), cells).lanes) == (20, 200)
    assert 80 < roomy.lanes < 140
    tight = allocate(Execution(memory_gb=roomy.footprint.bytes(3, 1) / 0.8e9 + 1e-6), cells)
    assert tight.cells == 1
    assert tight.lanes <= 3


def test_a_gpu_that_jax_does_not_use_is_pointed_out(tmp_path, fljax_cli, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "has an NVIDIA GPU, but JAX runs on the CPU" in fljax_cli("plan", "quickstart").stderr


def test_shards_cover_the_study_once(tmp_path, fljax_cli):
    path = tiny.study_file(tmp_path, matrix={"seed": [1, 2, 3]})
    assert "2 of 2 cells" in fljax_cli("run", path, "--shard", "0/2", "--out", tmp_path / "out").stderr
    assert "1 of 1 cells" in fljax_cli("run", path, "--shard", "1/2", "--out", tmp_path / "out").stderr
    assert set(fljax.load(tmp_path / "out").cells["status"]) == {"done"}


def test_the_final_model_predicts_what_was_measured(tmp_path):
    results = fljax.run(tiny.study(matrix={"model": ["mlp", tiny.Normed]}), tmp_path)
    data = tiny.dataset()
    for cell, accuracy in zip(results.cells["cell"], results.cells["accuracy"], strict=True):
        assert np.mean(results.model(cell).predict(data.x_test) == data.y_test) == pytest.approx(accuracy)
    with pytest.raises(fljax.InputError, match="not trained with this model"):
        results.model(cell, "mlp")


def test_labels_stay_text(tmp_path, fljax_cli):
    label = "=a_b & <i>50%[/red] ../x"
    path = tiny.study_file(tmp_path, aggregator={"name": "fedavg", "label": label})
    assert label in fljax_cli("run", path, "--out", tmp_path / "out").stdout
    assert "<i>" not in fljax.load(tmp_path / "out")._repr_html_()
    assert f",'{label}," in fljax_cli("export", tmp_path / "out").stdout


def test_tensorboard_export(tmp_path, fljax_cli):
    pytest.importorskip("tensorboardX")
    from tensorboardX.proto.event_pb2 import Event

    results = fljax.run(tiny.study(aggregator={"name": "fedavg", "label": "../x"}), tmp_path / "out")
    for _ in range(2):
        assert fljax_cli("export", tmp_path / "out", "--tensorboard", tmp_path / "board").returncode == 0
    [file] = (tmp_path / "board").rglob("events.*")
    content, accuracies = file.read_bytes(), {}
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        accuracies.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "accuracy")
    assert accuracies == pytest.approx(results.rounds.set_index("round")["accuracy"].dropna().to_dict())


def test_list_names_everything(fljax_cli):
    listed = fljax_cli("list").stdout
    for registry, _ in KINDS.values():
        assert all(component.name in listed for component in registry)
    assert "std=0.5" in listed


def test_check_tries_a_users_rules(tmp_path, fljax_cli):
    path = tmp_path / "rules.py"
    path.write_text("import fljax\n@fljax.aggregator(flat=True)\ndef first(updates):\n    return updates[0]\n")
    checked = fljax_cli("check", path)
    assert checked.returncode == 1
    assert any("client order" in line and "failed" in line for line in checked.stdout.splitlines())


EVERYONE = {"clients": {"per_round": 8}, "server": {"f": 1}}


@pytest.mark.slow
def test_every_rule_runs_in_a_study(tmp_path):
    quick = {"fit": {"rounds": 2, "steps": 2, "attacks": ["ipm"]}}
    rules = [
        "oracle",
        *({"name": rule.name, **quick} if rule.prepare else rule.name for rule in KINDS["aggregator"][0]),
    ]
    rules += [{"name": "trimmed_mean", "pre": [step.name]} for step in KINDS["pre"][0]]
    study = tiny.study(matrix={"aggregator": rules, "attack": ["nan", "adaptive"]}, model=tiny.Normed, **EVERYONE)
    cells = fljax.run(study, tmp_path, **{"attackers.count": 1}).cells
    assert set(cells["status"]) == {"done"}
    assert cells.query("attack == 'nan'")["accuracy"].min() > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("buffers", ["separate", "joint"])
def test_every_attack_changes_a_study_at_its_defaults(tmp_path, buffers):
    attacks = ["none", *(a.name for a in KINDS["attack"][0] if isinstance(a, Attack) or a.fits("images"))]
    study = {"rounds": 2, "dataset": {"train_size": 1500}, "model": "mlp", "matrix": {"attack": attacks}}
    if buffers == "joint":
        study = tiny.study(model=tiny.Normed, server={"buffers": buffers}, matrix={"attack": attacks})
        study["exclude"] = [{"attack": "dba"}]  # its trigger is wider than these images
    results = fljax.run(study, tmp_path)
    cells = results.cells.set_index("attack")
    assert set(cells["status"]) <= {"done", "diverged"}
    loss = cells.query("status == 'done'")["loss"]
    assert np.isfinite(loss).all()
    assert (loss.drop("none") != loss["none"]).all()
    # A diverged cell has no loss to compare. Its attack must have sent numbers, and longer updates than the clean ones.
    sent = results.clients.merge(cells["cell"].reset_index()).query("attack not in @loss.index or attack == 'none'")
    assert np.isfinite(sent.query("round == 1")["update_norm"]).all()
    longest = sent.groupby("attack")["update_norm"].max()
    assert (longest.drop("none") > longest["none"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["clients.algorithm", "clients.schedule", "server.optimizer"])
def test_every_algorithm_learns_under_any_rule(tmp_path, key):
    matrix = {key: [component.name for component in KINDS[key][0]], "aggregator": ["median", "fltrust"]}
    rounds = fljax.run(tiny.study(matrix=matrix, rounds=12, eval={"every": 1}), tmp_path).rounds
    loss = rounds.pivot(index="cell", columns="round", values="loss")
    assert (loss[12] < loss[1]).all()
