"""A tiny study for each kind of data, on files that it writes."""

import numpy as np
import pandas as pd

ROWS = 240
SIZES = {"rounds": 2, "clients": {"total": 8, "per_round": 8, "batch_size": 16}}
WORDS = ["the", "film", "was", "and", "very", "not"]


def table():
    """`ill` follows from `dose` and `ward`."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"dose": rng.normal(50, 10, ROWS), "ward": rng.choice(["east", "west"], ROWS)})
    rows[["age", "pulse", "weight", "height", "sleep"]] = rng.normal(size=(ROWS, 5))
    rows["ill"] = np.where(rows["dose"] + 8 * (rows["ward"] == "east") > 57, "yes", "no")
    return rows.assign(site=rng.choice(list("abcdef"), ROWS))


def reviews():
    """One word among 2 to 7 others gives the mood."""
    rng = np.random.default_rng(0)
    moods = rng.choice(["bad", "good"], ROWS)
    texts = [" ".join(rng.permutation([mood, *rng.choice(WORDS, rng.integers(2, 8))])) for mood in moods]
    return pd.DataFrame({"review": texts, "mood": moods})


def lines():
    """Stretches of one of two cycles of letters, so that each letter tells the next."""
    rng = np.random.default_rng(0)
    cycles = rng.choice(["abcde" * 4, "vwxyz" * 4], ROWS)
    return pd.DataFrame({"line": [cycle[rng.integers(4) :][: rng.integers(4, 12)] for cycle in cycles]})


KINDS = {
    "table": (table, {"label": "ill", "drop": "site"}),
    "text": (reviews, {"label": "mood", "text": "review"}),
    "next token": (lines, {"text": "line", "tokenizer": "characters"}),
}


def study(folder, kind, dataset=None, **changes):
    """A study as a dictionary. `dataset` adds to the kind's keys, and drops those that it sets to None."""
    make, keys = KINDS[kind]
    make().to_csv(path := folder / f"{make.__name__}.csv", index=False)
    return {"dataset": {"name": str(path), **keys, **(dataset or {})}, **SIZES, **changes}
