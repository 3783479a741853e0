"""No copy of a test example is trained on."""

import numpy as np
import pandas as pd
import pytest

from fljax.data import Dataset, load_dataset
from fljax.data.repeats import original_texts, originals, row_hashes
from fljax.errors import InputError
from tests.data.support import noise, noted

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(200, 4))).assign(label=RNG.integers(0, 2, 200))
TEXTS = pd.DataFrame({"text": [" ".join(RNG.choice(list("abcdefgh"), 20)) for _ in range(200)], "label": ROWS["label"]})
IMAGES = noise(200, 6, 6, 1)


def shared(data):
    return np.isin(row_hashes(data.x_test), data.hashes).sum()


@pytest.mark.parametrize(
    "load",
    [
        lambda: load_dataset(pd.concat([ROWS] * 3)),
        lambda: load_dataset(pd.concat([ROWS] * 3).assign(id=range(600))),
        lambda: load_dataset(pd.concat([ROWS] * 3).assign(site=np.arange(600) % 7), client="site"),
        lambda: load_dataset(pd.concat([TEXTS, TEXTS.assign(text=TEXTS["text"].str.upper())])),
        lambda: Dataset(np.concatenate([IMAGES] * 2), np.tile(ROWS["label"], 2)),
    ],
)
def test_copies_stay_on_one_side_of_a_split(load):
    data, notes = noted(load)
    assert not shared(data) and "repeat another beyond chance" in notes
    assert len(data.x_test) == pytest.approx(len(data.x_train) / 4, rel=0.1)


def test_what_repeats_by_chance_is_no_copy():
    votes = RNG.integers(0, 2, (500, 6))
    assert originals(votes).tolist() == list(range(500))
    assert original_texts(["ok", "thanks", *TEXTS["text"]] * 2)[202:205].tolist() == [202, 203, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("table", [ROWS, TEXTS])
def test_a_test_set_that_is_part_of_the_training_set_is_refused(table):
    with pytest.raises(InputError, match="40 of the 40 test examples are also in the training set"):
        load_dataset(table, test=table[::5])


def test_a_validation_set_that_is_the_test_set_is_refused():
    labels = ROWS["label"]
    with pytest.raises(InputError, match="test examples are also in the validation set"):
        Dataset(IMAGES[:150], labels[:150], IMAGES[150:], labels[150:], x_val=IMAGES[150:], y_val=labels[150:])


def test_a_few_copies_leave_the_training_set_unless_the_split_is_published():
    parts = IMAGES[:155], ROWS["label"][:155], IMAGES[150:], ROWS["label"][150:]
    data, notes = noted(Dataset, *parts)
    assert len(data.x_train) == 150 and not shared(data) and "5 training examples are also in the test set" in notes
    assert shared(Dataset(*parts, published=True)) == 5
