"""Real tables and text that need no download."""

from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data.base import Dataset
from fljax.data.examples import Examples, split
from fljax.data.reading import Reading
from fljax.data.tables.fitting import table_dataset
from fljax.data.text.corpus import TEXT_KEYS, text_dataset
from fljax.errors import optional

FOLDER = Path(__file__).parent / "bundled"


def _bundled(name: str) -> tuple[Examples, Examples, list[str]]:
    """The training rows, the test rows and the classes' names."""
    table = pd.read_csv(FOLDER / f"{name}.csv.gz")
    labels, names = pd.factorize(table.pop("label"), sort=True)
    trains, rows = table.pop("split").to_numpy() == "train", Examples(table, labels)
    return rows.take(trains), rows.take(~trains), names.tolist()


def read_breast_cancer() -> Dataset:
    """scikit-learn's copy of the Wisconsin diagnostic data."""
    table = optional("sklearn.datasets", "tables").load_breast_cancer(as_frame=True)
    train, test, classes = split(Examples(table.data, np.asarray(table.target)), None, table.target_names.tolist())
    return table_dataset(train, test, "breast_cancer", classes)


def read_landsat() -> Dataset:
    train, test, classes = _bundled("landsat")
    return table_dataset(train, test, "landsat", classes)


def read_glosses(reading: Reading) -> Dataset:
    reading.allow("glosses", "label", *TEXT_KEYS)
    train, test, classes = _bundled("glosses")
    return text_dataset(train, test, "glosses", reading, classes)
