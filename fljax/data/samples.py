"""Real tables and text that need no download."""

from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data.base import Dataset, table_dataset
from fljax.data.examples import Examples, Parts, split
from fljax.data.reading import Reading
from fljax.data.repeats import originals
from fljax.data.text.corpus import TEXT_KEYS, text_dataset
from fljax.errors import optional

FOLDER = Path(__file__).parent / "bundled"


def _bundled(name: str) -> tuple[Parts, list[str]]:
    """The rows, and the classes' names."""
    table = pd.read_csv(FOLDER / f"{name}.csv.gz")
    labels, names = pd.factorize(table.pop("label"), sort=True)
    trains, rows = table.pop("split").to_numpy() == "train", Examples(table, labels)
    return {"train": rows.take(trains), "test": rows.take(~trains)}, names.tolist()


def read_breast_cancer() -> Dataset:
    """scikit-learn's copy of the Wisconsin diagnostic data."""
    table = optional("sklearn.datasets", "tables").load_breast_cancer(as_frame=True)
    rows = {"train": Examples(table.data, np.asarray(table.target))}
    return table_dataset(*split(rows, originals, table.target_names.tolist()), "breast_cancer")


def read_landsat() -> Dataset:
    return table_dataset(*_bundled("landsat"), "landsat")


def read_glosses(reading: Reading) -> Dataset:
    reading.allow("glosses", "label", *TEXT_KEYS)
    parts, classes = _bundled("glosses")
    return text_dataset(parts, "glosses", reading, classes)
