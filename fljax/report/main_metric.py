"""A report compares rules by accuracy. For regression, R² takes its place: it too is best at 1, on any task."""

import re

import pandas as pd

R2 = "r2"


def with_main_metric(table: pd.DataFrame) -> pd.DataFrame:
    """A model that is worse than predicting the mean counts as that, so that one wild cell cannot decide a mean."""
    return table.assign(accuracy=table[R2].clip(lower=0)) if R2 in table else table


def reworded(text: str, cells: pd.DataFrame) -> str:
    """One of the report's own texts, about the main metric of these cells."""
    if R2 not in cells:
        return text
    text = text.replace("chance accuracy", "R² = 0").replace("is more accurate than", "has a higher R² than")
    return re.sub(r"\b[Aa]ccurac(y|ies)\b", "R²", text)
