"""Frozen weights: held once, named by their content, and run once on an unchanged input."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fljax
from fljax.arrays import read_arrays
from fljax.engine.task import Task
from fljax.errors import InputError
from fljax.study.study import load_study
from tests import kinds, tiny
from tests.engine.test_kinds import one_round
from tests.models.folders import BERT_TOKENS, bert_folder, gpt2_folder, resnet_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


def pretrained(folder, train="head"):
    return {"name": "pretrained", "source": str(folder), "train": train}


def cell_of(study):
    return load_study(study).cells[0]


def test_a_cells_name_follows_the_weights_and_not_their_folder(tmp_path):
    folders = [bert_folder(tmp_path / name, seed) for name, seed in [("a", 0), ("b", 0), ("c", 1)]]
    first, moved, other = (cell_of(kinds.study(tmp_path, "text", model=pretrained(own))).id for own in folders)
    assert first == moved != other


def test_data_are_prepared_as_the_pretrained_model_wants(tmp_path):
    text = cell_of(kinds.study(tmp_path, "text", model=pretrained(bert_folder(tmp_path / "bert")))).source.dataset
    assert text.info.vocab_size == len(BERT_TOKENS) and set(text.x_train[:, 0]) == {BERT_TOKENS.index("[CLS]")}
    model = pretrained(resnet_folder(tmp_path / "resnet"))
    images = cell_of(tiny.study(model=model)).source.dataset
    np.testing.assert_array_equal(images.x_test, np.repeat(tiny.dataset().x_test, 3, axis=3))
    np.testing.assert_allclose(images.form.mean, [0.485, 0.456, 0.406])
    assert cell_of({"dataset": "mnist", "model": model}).source.info.input_shape == (28, 28, 3)


@pytest.mark.parametrize(
    ("keys", "message"), [({"tokenizer": "words"}, "brings its tokenizer"), ({"max_length": 500}, "reads at most")]
)
def test_keys_that_a_pretrained_model_cannot_follow_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load_study(kinds.study(tmp_path, "text", keys, model=pretrained(bert_folder(tmp_path / "bert"))))


def test_features_are_computed_once_and_again_if_their_file_or_the_weights_change(tmp_path, cache):
    def features(seed):
        cell = cell_of(kinds.study(tmp_path, "text", model=pretrained(bert_folder(tmp_path / str(seed), seed))))
        task = Task.on(jax.devices()[0], cell.source.dataset, cell.network, None)
        direct = jax.jit(Task.embed)(task, task.x_test)
        np.testing.assert_allclose(task.features["test"], direct, atol=1e-5)
        return np.asarray(task.features["test"]), {file: file.stat().st_mtime_ns for file in cache.iterdir()}

    first, files = features(0)
    assert len(files) == 2 and features(0)[1] == files
    for file in files:
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    np.testing.assert_array_equal(features(0)[0], first)
    assert len(features(1)[1]) == 4


def test_a_clean_round_and_its_evaluation_do_not_run_a_frozen_body(tmp_path):
    study = tiny.study(model=pretrained(resnet_folder(tmp_path / "resnet")), aggregator="fedpareto_verified")
    federation = fljax.federation(study)

    def program(federation):
        plan = jax.tree.map(lambda leaf: leaf[0], federation.plans(1, 1))
        return (
            jax.jit(lambda f, state: f.evaluate(f.round(state, plan)[0])).lower(federation, federation.init()).as_text()
        )

    assert "stablehlo.convolution" not in program(federation)
    task = federation.task
    assert "stablehlo.convolution" in jax.jit(Task.embed).lower(task, task.examples(np.arange(2))[0]).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["label_flip", "word_trigger"])
def test_kept_features_give_what_the_body_would(tmp_path, attack):
    study = kinds.study(tmp_path, "text", model=pretrained(bert_folder(tmp_path / "bert")), attack=attack)
    kept = fljax.federation(study)
    direct = replace(kept, task=replace(kept.task, features={}))
    states = [one_round(federation)[0] for federation in (kept, direct)]
    np.testing.assert_allclose(states[0].model, states[1].model, atol=1e-4)
    assert kept.evaluate(states[0])["loss"] == pytest.approx(float(direct.evaluate(states[1])["loss"]), abs=1e-4)


@pytest.mark.slow
def test_lora_holds_its_base_once_and_stores_none_of_it(tmp_path):
    folder = gpt2_folder(tmp_path / "gpt2")
    study = kinds.study(tmp_path, "next token", {"tokenizer": None}, model=pretrained(folder, "lora"))
    federation = fljax.federation(study | {"execution": {"lanes": 8}})
    plan = jax.tree.map(lambda leaf: leaf[0], federation.plans(1, 1))
    traced = jax.jit(fljax.Federation.round).trace(federation, federation.init(), plan)
    table = load_file(folder / "model.safetensors")["transformer.wte.weight"]
    assert [aval.shape for aval in traced.jaxpr.in_avals].count(table.shape) == 1
    program = traced.lower().as_text()
    assert "x".join(map(str, (8, *table.shape))) not in program

    results = fljax.run(study, tmp_path / "out")
    [cell] = results.cells["cell"]
    stored, _ = read_arrays(tmp_path / "out" / "cells" / cell / "model.safetensors")
    assert sum(array.size for array in stored.values()) == federation.task.net.whole.size
    assert results.model(cell).probabilities("abc").shape == (1, len(table))
    with pytest.raises(InputError, match="pretrained weights differ"):
        results.model(cell, pretrained(gpt2_folder(tmp_path / "other", seed=1), "lora"))
