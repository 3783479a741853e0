import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax.data.text import Tokens, Vocabulary
from fljax.errors import InputError
from tests.data.tables.support import read
from tests.data.text.support import framed_tokenizer

REVIEWS = pd.DataFrame(
    {"review": ["A good film, a GOOD end.", "A bad film", "isn’t good", "bad"], "outcome": [1, 0, 0, 0]}
)


def with_test(folder, train, test, **keys):
    test.to_csv(folder / "test.csv", index=False)
    return read(folder, train, test=folder / "test.csv", **{"text": "review", **keys})


def test_words_come_from_the_training_text_alone(tmp_path):
    test = pd.DataFrame({"review": ["a superb superb superb film"], "outcome": [1]})
    data, _ = with_test(tmp_path, REVIEWS, test, vocab_size=5, max_length=6)
    assert data.form.vocabulary.text(range(5)) == "[UNK] a good bad film"
    assert data.x_train.tolist() == [[1, 2, 4, 0, 1, 2], [1, 3, 4, -1, -1, -1], [0, 2, -1, -1, -1, -1], [3, *[-1] * 5]]
    assert data.x_test.tolist() == [[1, 0, 0, 0, 4, -1]]
    assert "60.0% of the test text's tokens are unknown" in data.remarks[1] and "25% of the training" in data.remarks[2]


@given(st.lists(st.text("aAé'’-.9_ \n浪ि👩", min_size=1), min_size=1), st.booleans())
def test_a_large_vocabulary_knows_all_its_training_text(texts, characters):
    vocabulary = Vocabulary.learn(texts, 10_000, characters=characters)
    assert {token for ids in vocabulary.tokenize(texts) for token in ids} == set(range(1, vocabulary.size))


@pytest.mark.slow
def test_every_process_learns_the_same_tokenizer():
    program = "from fljax.data.text import Vocabulary as V; print(V.learn(['c b a e d', 'h g f'], 6).spec)"
    runs = [{**os.environ, "PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", program], env=env) for env in runs}) == 1


def test_each_token_but_the_first_is_predicted_once(tmp_path):
    train = pd.DataFrame({"review": ["abcab\ncd", "a", "ba"], "who": ["x", "y", "z"]})
    test = pd.DataFrame({"review": ["ab!c"]})
    data, notes = with_test(tmp_path, train, test, label=None, client="who", tokenizer="characters", max_length=3)
    assert data.show(data.x_train) == ["abc", "ab\n", "c", "b"]
    assert data.show(data.y_train) == ["bca", "b\nc", "d", "a"]
    assert data.client_ids.tolist() == [0, 0, 0, 1] and "1 clients have no text" in notes
    assert [label >= 0 and data.class_names[label] for label in data.y_test[0]] == ["b", False, "c"]
    assert data.show(data.form.encode("abcab")) == ["cab"]


def test_line_ends_inside_a_text_do_not_count(tmp_path):
    content = "review\n" + '"one,\ntwo"\n' * 9
    keys = {"label": None, "text": "review", "tokenizer": "characters"}
    assert read(tmp_path, content, **keys)[0].digest == read(tmp_path, content.replace("\n", "\r\n"), **keys)[0].digest


def test_empty_texts_are_left_out_and_null_is_a_word(tmp_path):
    data, notes = with_test(tmp_path, REVIEWS.assign(review=["null", "", " ", "007"]), REVIEWS)
    assert data.show(data.x_train) == ["null", "007"]
    assert "2 of 4 rows have an empty text and are left out: line 3, 4." in notes


def test_a_given_tokenizer_frames_each_text(tmp_path):
    data, _ = with_test(tmp_path, REVIEWS, REVIEWS, tokenizer=framed_tokenizer(tmp_path), max_length=4)
    assert data.show(data.x_train) == [
        "[CLS] a good [SEP]",
        "[CLS] a bad [SEP]",
        "[CLS] [UNK] good [SEP]",
        "[CLS] bad [SEP]",
    ]
    form = Tokens.from_notes(json.loads(json.dumps(data.form.notes())))
    assert form == data.form and (form.encode(REVIEWS["review"]) == data.x_train).all()


@pytest.mark.parametrize("raw", [["good", ""], [1], REVIEWS])
def test_a_form_takes_only_texts(raw):
    with pytest.raises(InputError, match=r"text 1 is empty|takes a string"):
        Tokens(Vocabulary.learn(["good"], 9), 4).encode(raw)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "reviews"}, "Did you mean 'review'"),
        ({"tokenizer": "character"}, "Did you mean 'characters'"),
        ({"vocab_size": 1}, "2 or more"),
        ({"categorical": "review"}, "categorical has no effect on text"),
    ],
)
def test_refusals(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        with_test(tmp_path, REVIEWS, REVIEWS, **keys)


@pytest.mark.parametrize("content", ["", "{}", "[1]"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match="cannot read the tokenizer"):
        Vocabulary.read(tmp_path / "tokenizer.json")
