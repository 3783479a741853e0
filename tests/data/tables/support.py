"""A small table, and reading it."""

import numpy as np
import pandas as pd

from fljax.data.reading import Reading
from fljax.data.tables.reading import read_table
from tests.data.support import noted


def patients(rows=60, seed=0):
    """`dose` says much about `outcome`; `age` has gaps, and `ward` has missing values."""
    rng = np.random.default_rng(seed)
    ill = np.arange(rows) % 2
    return pd.DataFrame(
        {
            "age": np.where(np.arange(rows) % 7 == 3, np.nan, rng.integers(20, 90, rows)),
            "dose": (rng.normal(size=rows) + ill).round(2),
            "ward": rng.choice(np.array(["east", "Süd, 2", "west", None]), rows),
            "smoker": rng.random(rows) < 0.3,
            "site": rng.integers(1, 4, rows),
            "outcome": np.where(ill, "ill", "well"),
        }
    )


def read(folder, content, name="table.csv", **keys):
    """The dataset of a file with this content, and the notes that reading it gives."""
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return noted(read_table, folder / name, Reading(**{"label": "outcome", **keys}))
