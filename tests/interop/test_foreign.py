import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from fljax.columns import FIGURES, METRICS, ROUND_COLUMNS
from fljax.errors import InputError
from fljax.files import sha256
from fljax.interop.foreign import read_foreign
from fljax.report import StudyData, write_report
from fljax.report.csv_text import to_csv
from fljax.report.figures import gallery
from tests.report.studies import cells, study

HEADER = "dataset,model,aggregator,attack,seed,accuracy,loss,partition.alpha\n"
PLAIN = HEADER + "mnist,NA,Müller,none,1,0.8125,1.234,0.5\nmnist,None,krum,x,2,0.07,0.5,1\n"
GERMAN = PLAIN.replace(",", ";").replace("0.", "0,").replace("1.", "1,")


def read(tmp_path, content, **options):
    path = tmp_path / "results.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_foreign(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", ",,\n", "\n,,,\n\n")),
        *(PLAIN.replace(",", delimiter) for delimiter in (";", "\t", ", ")),
        GERMAN,
        "sep=;\nResults, by dataset\n\n" + GERMAN,
        GERMAN.replace("0,8125", "81,25 %").replace("0,07", "7%"),
        PLAIN.replace("accuracy", " Accuracy (%)").replace("0.8125", "81.25").replace("0.07", "7"),
        PLAIN + HEADER,
    ],
)
def test_a_csv_as_spreadsheets_save_it(tmp_path, content):
    first, second = read(tmp_path, content)
    assert first.labels == dict(dataset="mnist", model="NA", aggregator="Müller", attack="none", seed=1)
    assert first.metrics == dict.fromkeys(FIGURES) | dict(accuracy=0.8125, loss=1.234)
    assert first.facts == dict(clean=True, backdoor=False, reference=False, num_classes=10)
    assert first.source == {"file": "results.csv", "sha256": sha256(tmp_path / "results.csv")}
    assert (second.labels["model"], second.metrics["accuracy"]) == ("None", 0.07)
    assert (first.axes, second.axes) == ({"partition.alpha": 0.5}, {"partition.alpha": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("0.07", "7"), r"line 3: accuracy is '7'.*85%"),
        (PLAIN.replace("0.8125", "81%"), "line 3: accuracy is '0.07', but line 2 has a percent sign"),
        (PLAIN.replace("0.07", "good"), "line 3: accuracy is 'good', which is not a number"),
        (PLAIN.replace("0.07", ""), "line 3: accuracy is ''.*status"),
        (PLAIN.replace("0.07", "0,07"), "line 3: '1' is in column 9"),
        (PLAIN.replace("krum", '"krum'), "line 3.*quotes"),
        (PLAIN.replace("Müller", '"a\nb"').replace("0.07", "7"), "line 4: accuracy is '7'"),
        (PLAIN.replace("Müller", '"a').replace("krum", '"b"'), "line 2.*quotes"),
        (PLAIN.replace("x,2", "x,2.5"), "line 3: seed is '2.5'"),
        (GERMAN.replace("0,07", "0.07"), "line 2: loss is '1,234'.*decimals or thousands"),
        (PLAIN + PLAIN.splitlines()[1], "line 4.*on line 2 too"),
        (PLAIN + "Mean,,,,,0.44", "line 4: model is ''"),
        (PLAIN.replace("attack", "atack"), "line 1: no column attack"),
        (PLAIN.replace("loss", "Seed"), "two columns are named 'seed'"),
        (PLAIN.replace("loss", "round"), "without --rounds"),
        ("dataset,model,aggregator,attack,accuracy,status\nd,m,a,x,,divergd", "Did you mean 'diverged'"),
        ("dataset,model,aggregator,attack,accuracy,status\nd,m,a,x,,diverged", "--num-classes"),
        (PLAIN.replace("mnist,None", "MNIST,None"), "line 3: dataset is 'MNIST', but 'mnist' on line 2"),
        (PLAIN.replace("partition.alpha", "seconds"), "'seconds' differs in every row"),
        (HEADER, "no rows"),
        ("", "it is empty"),
        (PLAIN.encode("cp1252"), "is not UTF-8 text"),
        (b"PK\3\4\0\0", "Save it as CSV"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_na_among_an_axis_of_numbers_means_that_it_does_not_apply(tmp_path):
    assert read(tmp_path, PLAIN.replace(",1\n", ",NA\n"))[1].axes == {}


def test_facts_come_from_columns_names_and_the_argument(tmp_path):
    rows = ["CIFAR-100,m,oracle,base,0.5,0.1,,yes", "mine,m,a,own,0.5,0.9,done,", "mine,m,b,own,0.1,0,Diverged,"]
    found = read(
        tmp_path, "\n".join(["dataset,model,aggregator,attack,accuracy,asr,status,clean", *rows]), num_classes=7
    )
    assert found[0].facts == dict(clean=True, backdoor=False, reference=True, num_classes=100)
    assert found[2].facts == dict(clean=False, backdoor=True, reference=False, num_classes=7)
    assert found[2].metrics == dict.fromkeys(FIGURES)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), st.floats(0, 1), st.floats(0, 1e30))
@example("'=1+1", 1 / 3, 1.234)
@example(' a\r"b",\n; ', 1e-300, 123.456)
@example("a\rb", 0.0, 1000.0)
@example("-", 1.0, 0.1 + 0.2)
def test_export_reads_back_exactly(tmp_path_factory, label, accuracy, loss):
    row = dict(dataset="d", model="m", aggregator=label, attack="x", seed=2**60 + 1, accuracy=accuracy, loss=loss)
    axes = {"a.number": -loss, "a.text": "007", "a.flag": True, "a.signed": "-1"}
    (cell,) = read(tmp_path_factory.mktemp("csv"), to_csv(pd.DataFrame([row | axes])))
    assert row.items() <= (cell.labels | cell.metrics).items()
    assert cell.axes == axes


def test_export_import_report_gives_the_same_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MOST_OF_A_KIND", 0)
    results = {"=a": [1 / 3, 0.7, 0.2], "b": [0.1, "diverged", "failed"], "oracle": [0.9, 0.8, 0.85]}
    frames = [cells(results, dataset=name, asr=0.01, ttlr=0.1) for name in ("mnist", "svhn")]
    for name, fraction in [("mnist", 0.1), ("mnist", 0.25), ("svhn", 0.1)]:
        frames.append(cells(results, dataset=name, attack="badnets", asr=fraction, **{"attackers.fraction": fraction}))
    original = study(*frames, axes=["attackers.fraction"])
    found = read(tmp_path, to_csv(original.cells))
    table = pd.DataFrame([c.labels | c.metrics | c.axes | dict(status=c.status, rounds=c.rounds) for c in found])
    table = table.assign(cell=table.index.astype(str), provenance="summary_only")
    facts = pd.DataFrame([cell.facts for cell in found], table["cell"])
    imported = StudyData("A study", table, pd.DataFrame(columns=list(ROUND_COLUMNS)), facts, original.axes)
    before, after = (
        write_report(d, tmp_path / n, versus="b").parent / "tables" for n, d in [("1", original), ("2", imported)]
    )
    same = {path.stem for path in after.iterdir()} - {"provenance", "ledger"}
    assert {path.stem for path in before.iterdir()} - same == {
        *("provenance", "ledger", "original_ranks", "attacker_weight", "rounds_over_f")
    }
    assert {"accuracy", "backdoor", "versus", "attack_change", "leave_one_dataset_out"} <= same
    for path in [path for path in after.iterdir() if path.stem in same]:
        assert path.read_bytes() == (before / path.name).read_bytes(), path.name


GOOD = ["1,2.0,0.4,0.1,0.2,0.0,1.5,3.1,8", "2,1.0,0.8,0.05,0.6,0.25,1.4,3.0,8"]
NAN_MODEL = [GOOD[0], "2,,0.098,0.0,0.0,1.0,1.4,3.0,8", "3,,0.098,0.0,0.0,1.0,1.4,3.0,8"]


def bench_run(folder, *, attack="none", rule="krum", rows=GOOD, alpha=0.3, **sections):
    folder.mkdir(parents=True)
    config = dict(experiment_name=folder.name, seed=1, dataset={"name": "mnist"}, model={"name": "simple_cnn"})
    config |= dict(method={"name": rule}, attack={"name": attack}, federated={"rounds": 3})
    config |= dict(partition={"type": "dirichlet", "dirichlet_alpha": alpha}, **sections)
    (folder / "config_snapshot.yaml").write_text(yaml.safe_dump(config))
    columns = ["test_accuracy", "test_ece", "worst_client_accuracy", "attack_success_rate"]
    header = ",".join(["round", "test_loss", *columns, "weight_entropy", "round_runtime_sec", "num_selected_clients"])
    (folder / "metrics_round.csv").write_text("\n".join([header, *rows]))
    final = zip(columns, rows[-1].split(",")[2:], strict=False)
    (folder / "summary.json").write_text(json.dumps({f"final_{name}": float(value) for name, value in final}))
    return folder


def test_a_run_folders_unmeasured_success_rate_is_not_zero(tmp_path):
    (cell,) = read_foreign(bench_run(tmp_path / "run", rule="trimmed_mean"))
    assert cell.metrics == dict.fromkeys(METRICS) | dict(accuracy=0.8, loss=1.0, ece=0.05, worst_client_accuracy=0.6)
    assert (cell.status, cell.rounds, cell.axes, cell.source["file"]) == ("done", 2, {}, "run/summary.json")
    assert [(row["accuracy"], row["asr"], row["weight_entropy"]) for row in cell.history] == [
        (0.4, None, None),
        (0.8, None, None),
    ]


def test_the_user_says_which_success_rate_it_is(tmp_path):
    folder = bench_run(tmp_path / "run", attack="badnets")
    with pytest.raises(InputError, match="--success-rate"):
        read_foreign(folder)
    (cell,) = read_foreign(folder, success_rate="ttlr")
    assert (cell.metrics["asr"], cell.metrics["ttlr"], cell.facts["backdoor"]) == (None, 0.25, True)
    assert (cell.history[0]["ttlr"], cell.history[0]["weight_entropy"]) == (0, 1.5)


def test_a_nan_model_has_diverged_with_or_without_its_log(tmp_path):
    folder = bench_run(tmp_path / "run", rows=NAN_MODEL)
    (cell,) = read_foreign(folder)
    assert (cell.status, cell.rounds, [row["ece"] for row in cell.history]) == ("diverged", 2, [0.1, None])
    (folder / "metrics_round.csv").unlink()
    (cell,) = read_foreign(folder)
    assert (cell.status, cell.metrics, cell.history) == ("diverged", dict.fromkeys(METRICS), [])
    (folder / "summary.json").unlink()
    assert read_foreign(folder)[0].status == "incomplete"


def test_settings_that_differ_and_matter_become_axes(tmp_path):
    bench_run(tmp_path / "a/1", alpha=0.1, device="cpu", fedpareto={"temperature": 1})
    bench_run(tmp_path / "b/2", alpha=1.0, device="cuda", fedpareto={"temperature": 2})
    assert [cell.axes for cell in read_foreign(tmp_path)] == [{"partition.alpha": 0.1}, {"partition.alpha": 1}]
    bench_run(tmp_path / "c", alpha=1)
    with pytest.raises(InputError, match="same settings and seed"):
        read_foreign(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", '{"final', "summary.json is damaged"),
        ("summary.json", '{"final_test_accuracy": 80}', "from 0 to 1"),
        ("config_snapshot.yaml", "seed: 1", "no dataset.name"),
        ("config_snapshot.yaml", "", "holds no keys"),
        ("metrics_round.csv", "round,test_accuracy\n1,0.4", "ends in round 1"),
    ],
)
def test_a_damaged_run_is_named(tmp_path, name, content, message):
    (bench_run(tmp_path / "run") / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_foreign(tmp_path)


def test_a_path_without_results(tmp_path):
    with pytest.raises(InputError, match="no run folder"):
        read_foreign(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        read_foreign(tmp_path / "absent.csv")


@pytest.mark.skipif("FLJAX_TEST_DATA" not in os.environ, reason="needs FLJAX_TEST_DATA")
def test_the_benchmarks_own_configurations(tmp_path):
    for path in Path(os.environ["FLJAX_TEST_DATA"]).rglob("robustfl_bench/*.yaml"):
        shutil.copy(path, bench_run(tmp_path / path.stem) / "config_snapshot.yaml")
    found = read_foreign(tmp_path, success_rate="asr")
    assert [cell.facts["num_classes"] for cell in found] == [100, 10, 10, 10]
    assert [cell.axes["partition.alpha"] for cell in found] == [1, 0.3, 0.3, 1]
    assert ["aggregator.temperature" in cell.axes for cell in found] == [True, True, False, False]
