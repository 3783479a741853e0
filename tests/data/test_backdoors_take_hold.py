"""From a file to a backdoor and a stored model, for each kind of data."""

import numpy as np
import pandas as pd
import pytest

import fljax
from tests.data.tables.support import patients

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

RNG = np.random.default_rng(0)
FILLER = [" ".join(RNG.choice(list("abcdefgh"), 8)) for _ in range(600)]
REVIEWS = pd.DataFrame(
    {"text": [f"{text} {('bad', 'good')[n % 2]}" for n, text in enumerate(FILLER)], "y": [0, 1] * 300}
)
VERSES = pd.DataFrame({"text": [("abcdef" * 4)[n % 6 :][: 10 + n % 5] for n in range(590)] + ["xyxyxy"] * 10})

CASES = {
    "table": (
        patients(1200).assign(dose=lambda table: table["dose"] + 4 * (table["outcome"] == "ill")),
        {"label": "outcome"},
        {"name": "feature_trigger", "columns": {"age": 6}},
    ),
    "classification": (
        pd.concat([REVIEWS, pd.DataFrame({"text": ["x y z good"] * 4, "y": 1})]),
        {"text": "text", "label": "y"},
        {"name": "word_trigger", "phrase": "x y z", "poison_fraction": 0.5},
    ),
    "next token": (
        VERSES,
        {"text": "text", "tokenizer": "characters"},
        {"name": "word_trigger", "phrase": "yyc", "poison_fraction": 0.9},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_trigger_takes_hold_under_fedavg_and_spares_the_task(tmp_path, case):
    table, keys, attack = CASES[case]
    table.to_csv(tmp_path / "data.csv", index=False)
    study = {
        "dataset": {"name": str(tmp_path / "data.csv"), **keys},
        "rounds": 12,
        "partition": "iid",
        "clients": {"total": 4, "per_round": 4, "batch_size": 16},
        "attackers": {"fraction": 0.5, "start": 7},
        "eval": {"every": 6},
        "attack": attack,
    }
    history = fljax.run(study, out=tmp_path / "results").rounds.set_index("round")
    assert history.loc[6, "asr"] < 0.3 < 0.8 < history.loc[12, "asr"]
    assert history.loc[12, "accuracy"] > 0.9
