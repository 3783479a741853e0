"""Run the small studies whose figures stand in the manual's pages on tables, text and models, and print their rows.

The pages say which data files these need. They are looked for in the current folder.
"""

import argparse
from collections.abc import Callable, Iterator

import pandas as pd

import fljax
from benchmarks.records import KEEP_HELP, Row, keep, markdown_row

ADULT = {"name": "adult.csv.gz", "label": "income"}
REVIEWS = {"name": "imdb_5000.csv.gz", "text": "review", "label": "sentiment"}
PLAYS = {"name": "shakespeare.csv.gz", "text": "text", "client": "speaker", "tokenizer": "characters"}
CIFAR = "cifar10_small.npz"
Run = Callable[..., pd.DataFrame]


def figures(cells: pd.DataFrame, **columns: str) -> Row:
    """Each column's value, or its range over seeds."""
    ends = {title: cells[name].dropna().sort_values().map("{:.3f}".format) for title, name in columns.items()}
    return {title: " to ".join(dict.fromkeys([*own[:1], *own[-1:]])) for title, own in ends.items()}


def tables(run: Run) -> Iterator[Row]:
    trigger = {"name": "feature_trigger", "target_label": 1}
    changes = {
        "none": {},
        "`client: native-country`": {"dataset": ADULT | {"client": "native-country"}},
        "`attack: {name: feature_trigger, target_label: 1}`": {"attack": trigger},
        "the same with `parts: 3`": {"attack": trigger | {"parts": 3}},
        "the same with `columns: [fnlwgt, race]`": {"attack": trigger | {"columns": ["fnlwgt", "race"]}},
        "the same with `columns: [age, relationship]`": {"attack": trigger | {"columns": ["age", "relationship"]}},
        "`dataset: leaf_synthetic.json`": {"dataset": "leaf_synthetic.json"},
    }
    for name, change in changes.items():
        cells = run({"dataset": ADULT, "rounds": 20} | change)
        yield {"change": name} | figures(cells, accuracy="accuracy", AUC="auc", ASR="asr")


def text(run: Run) -> Iterator[Row]:
    reviews = {"dataset": REVIEWS, "rounds": 30, "matrix": {"seed": [1, 2, 3]}}
    plays = {"dataset": PLAYS, "rounds": 60, "clients": {"batch_size": 16}}
    stopping = reviews | {"attack": "word_trigger", "rounds": 40, "attackers": {"stop": 20}}
    common = {"name": "word_trigger", "phrase": "i watched this movie with my friend today"}
    king = {"name": "word_trigger", "phrase": "the king is Q", "poison_fraction": 0.9}
    for file, change, study in [
        ("`reviews.yaml`", "none", reviews),
        ("", "`attack: word_trigger`", reviews | {"attack": "word_trigger"}),
        ("", "the same with `rounds: 40` and `attackers: {stop: 20}`", stopping),
        ("", f"the same with `phrase: {common['phrase']}`", stopping | {"attack": common}),
        ("`plays.yaml`", "none", plays),
        ("", "`attack: {name: word_trigger, phrase: the king is Q, poison_fraction: 0.9}`", plays | {"attack": king}),
    ]:
        yield {"file": file, "change": change} | figures(run(study), accuracy="accuracy", ASR="asr")


def models(run: Run) -> Iterator[Row]:
    long, short = {"total": 2, "batch_size": 16, "lr": 0.005}, {"total": 25, "batch_size": 32, "lr": 0.02}
    for names, clients, rounds in [
        (["mlp", "lenet", "cnn2", "cnn4", "shufflenet_v2", "mobilenet_v3_small"], long, 4),
        (["mobilenet_v2", "efficientnet_b0"], short, 40),
        (["resnet18", "densenet121"], short, 8),
    ]:
        study = {"dataset": {"name": CIFAR, "test_size": 500}, "partition": "iid", "eval": {"every": rounds}}
        study |= {"rounds": rounds, "clients": clients | {"per_round": 2}, "server": {"root_size": 0, "anchor_size": 0}}
        written = {"`clients`": f"`{clients}`".replace("'", ""), "`rounds`": str(rounds)}
        for name in names:
            yield {"model": f"`{name}`"} | written | figures(run(study | {"model": name}), accuracy="accuracy")


def pretrained(run: Run) -> Iterator[Row]:
    for name, dataset, source, seeds in [
        ("5,000 training and 1,000 test images of CIFAR-10", CIFAR, "timm/resnet18.a1_in1k", [1]),
        ("4,000 training and 1,000 test reviews of IMDb", REVIEWS, "sentence-transformers/all-MiniLM-L6-v2", [1, 2, 3]),
    ]:
        cells = run({"dataset": dataset, "model": {"name": "pretrained", "source": source}, "matrix": {"seed": seeds}})
        yield {"dataset": name, "`source`": f"`{source}`", "seeds": str(len(seeds))} | figures(
            cells, accuracy="accuracy"
        )


def main() -> None:
    pages = {page.__name__: page for page in (tables, text, models, pretrained)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", choices=pages)
    parser.add_argument("--out", default="results/examples", help="the result folder, from which a second run resumes")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    asked, rows = parser.parse_args(), []

    def run(study: dict[str, object]) -> pd.DataFrame:
        cells = fljax.run(study, asked.out).cells
        if (cells["status"] != "done").any():
            raise RuntimeError(f"a cell of {study} did not finish")
        return cells

    for row in pages[asked.page](run):
        print(markdown_row(row.values()), flush=True)
        rows.append(row)
    if asked.keep:
        keep(f"examples_{asked.page}", rows, f"python scripts/measure_examples.py {asked.page}")


if __name__ == "__main__":
    main()
