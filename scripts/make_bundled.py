"""Build a bundled dataset from Debian's copy of its source.

python scripts/make_bundled.py fashion_mnist_small /usr/share/datasets/fashion-mnist     # dataset-fashion-mnist
python scripts/make_bundled.py landsat /usr/lib/R/site-library/mlbench/data              # r-cran-mlbench; pip: rdata
python scripts/make_bundled.py glosses /usr/share/wordnet                                # wordnet-base
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data import load_dataset
from fljax.data.samples import FOLDER

NOUN_FILES = {
    5: "animal",
    6: "artifact",
    8: "body",
    13: "food",
    15: "location",
    18: "person",
    20: "plant",
    27: "substance",
}
"""Eight of WordNet's lexicographer files, by number."""


def _first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))


def _write(table: pd.DataFrame, path: Path) -> None:
    table.to_csv(path, index=False, compression={"method": "gzip", "mtime": 0})


def fashion_mnist_small(source: Path, out: Path) -> None:
    """The first 600 training and 100 test images of each class, in file order."""
    whole = load_dataset("fashion_mnist", root=source)
    train, test = _first_of_each_class(whole.y_train, 600), _first_of_each_class(whole.y_test, 100)
    np.savez_compressed(
        out / "fashion_mnist_small.npz",
        x_train=whole.x_train[train],
        y_train=whole.y_train[train],
        x_test=whole.x_test[test],
        y_test=whole.y_test[test],
        class_names=whole.class_names,
    )


def landsat(source: Path, out: Path) -> None:
    """Every row, under the published split."""
    import rdata

    table = rdata.read_rda(source / "Satellite.rda", default_encoding="ascii")["Satellite"]
    label = table.pop("classes")
    split = np.where(np.arange(len(table)) < 4_435, "train", "test")
    _write(table.astype(int).assign(label=label, split=split), out / "landsat.csv.gz")


def glosses(source: Path, out: Path) -> None:
    """600 + 150 random definitions of each kind of noun, of four words or more, without their quoted examples."""
    entries = [line for line in (source / "data.noun").read_text().splitlines() if not line.startswith(" ")]
    rows = [
        (line.partition(" | ")[2].split('"')[0].strip(" ;:"), NOUN_FILES.get(int(line.split()[1]))) for line in entries
    ]
    table = pd.DataFrame(rows, columns=["text", "label"]).dropna().drop_duplicates("text")
    table = table[table["text"].str.split().str.len() >= 4]
    table = table.groupby("label").sample(750, random_state=0)
    table["split"] = np.where(table.groupby("label").cumcount() < 600, "train", "test")
    _write(table.sort_index(), out / "glosses.csv.gz")


if __name__ == "__main__":
    makers = {make.__name__: make for make in (fashion_mnist_small, landsat, glosses)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=makers)
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    makers[arguments.name](arguments.source, arguments.out)
