"""A real table that needs no download."""

import numpy as np

from fljax.data.base import Dataset
from fljax.data.examples import Examples, split
from fljax.data.tables.fitting import table_dataset
from fljax.errors import optional


def read_breast_cancer() -> Dataset:
    """scikit-learn's copy of the Wisconsin diagnostic data."""
    table = optional("sklearn.datasets", "tables").load_breast_cancer(as_frame=True)
    train, test, classes = split(Examples(table.data, np.asarray(table.target)), None, table.target_names.tolist())
    return table_dataset(train, test, "breast_cancer", classes)
