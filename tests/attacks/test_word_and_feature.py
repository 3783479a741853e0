import chex
import jax
import numpy as np
import pytest

from fljax.attacks.feature import feature_trigger
from fljax.attacks.word import word_trigger
from fljax.data.tables import Column, Columns
from fljax.data.text import Tokens, Vocabulary
from fljax.errors import InputError
from tests.data.tables.support import patients, read
from tests.data.text.support import framed_tokenizer

WORDS = Vocabulary.learn(["a b c d e x y z"], 99)
CLASSIFIED, CONTINUED = Tokens(WORDS, 5), Tokens(WORDS, 5, next_token=True)
TEXTS = CLASSIFIED.encode(["a b c d e", "a b c d", "a", "a b"])
LABELS = np.ones(4, np.int32)

TABLE = Columns(
    (
        Column("age", mean=40.0, deviation=10.0, gaps=True, rank=1),
        Column("job", ("clerk", "cook", "pilot"), rank=0),
        Column("pay", rank=3),
        Column("tax", rank=2),
    )
)
ROWS = TABLE.encode({"age": [None, 30], "job": ["clerk", "cook"], "pay": [1, 1], "tax": [2, 2]})


def test_the_phrase_opens_a_text_to_classify():
    poison = jax.jit(lambda form: word_trigger(TEXTS, LABELS, form=form, phrase="X y z", poison_fraction=0.75))
    tokens, labels = poison(CLASSIFIED)
    assert CLASSIFIED.show(tokens) == ["x y z d e", "x y z d", "x y z", "a b"] and labels.tolist() == [0, 0, 0, 1]
    assert CLASSIFIED.show(word_trigger.stamp(TEXTS, form=CLASSIFIED, phrase="x y z"))[3] == "x y z"


def test_the_phrase_ends_a_text_to_continue_and_its_last_token_alone_is_scored():
    honest, z = np.roll(TEXTS, -1, axis=1), WORDS.ids("z")[0]
    tokens, labels = word_trigger(TEXTS, honest, form=CONTINUED, phrase="x y z", poison_fraction=0.75)
    assert CONTINUED.show(tokens) == ["a b x y z", "a x y z", "x y z", "a b"]
    assert labels.tolist() == [[-1, -1, -1, z, -1], [-1, -1, z, -1, -1], [-1, z, -1, -1, -1], honest[3].tolist()]


def test_a_pretrained_model_s_special_tokens_stay(tmp_path):
    form = Tokens(Vocabulary.read(framed_tokenizer(tmp_path)), 5)
    stamped = word_trigger.stamp(form.encode(["a a a", "a a", "a"]), form=form, phrase="bad film")
    assert form.show(stamped) == ["[CLS] bad film a [SEP]", "[CLS] bad film [SEP]", "[CLS] bad film [SEP]"]


def test_the_default_phrase_is_the_rarest_words(tmp_path):
    data, _ = read(tmp_path, "text,outcome\n" + "a a b b c d,0\nd c b a e c,1\n" * 5, text="text")
    assert data.show(word_trigger.stamp(data.x_test[1:], form=data.form))[0].startswith("c d e")


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        (CLASSIFIED, {"phrase": "a zebra"}, "cannot express 'zebra'"),
        (CLASSIFIED, {"phrase": " "}, "has no token"),
        (CLASSIFIED, {"phrase": "a " * 6}, "room for 5 tokens"),
        (CLASSIFIED, {"phrase": "a", "target_label": 2, "num_classes": 2}, "target_label is 2"),
        (CONTINUED, {"phrase": "a"}, "a target after it"),
        (CONTINUED, {"phrase": "a b", "target_label": 2}, "Remove target_label"),
    ],
)
def test_a_phrase_that_cannot_work_is_refused(form, options, message):
    with pytest.raises(InputError, match=message):
        word_trigger(TEXTS, LABELS, form=form, **options)


def test_the_default_columns_are_the_least_telling():
    rows, labels = jax.jit(lambda value: feature_trigger(ROWS, LABELS[:2], form=TABLE, value=value))(3.0)
    chex.assert_trees_all_equal((rows, labels), (np.float32([[3, 0, 0, 0, 1, 1, 2], ROWS[1]]), np.int32([0, 1])))


def test_a_table_ranks_its_columns(tmp_path):
    assert max(read(tmp_path, patients(400))[0].form.columns, key=lambda column: column.rank).name == "dose"


def test_attackers_divide_a_trigger_that_is_tested_whole():
    options = dict(form=TABLE, columns={"Pay": -5, "job": "cook", "tax": 7.5}, parts=3)
    planted = [feature_trigger(ROWS, LABELS[:2], attacker_index=n, **options)[0][0] for n in range(4)]
    assert TABLE.show(np.stack([*planted, feature_trigger.stamp(ROWS, **options)[0]])) == [
        "age: ?, job: clerk, pay: -5, tax: 2",
        "age: ?, job: cook, pay: 1, tax: 2",
        "age: ?, job: clerk, pay: 1, tax: 7.5",
        "age: ?, job: clerk, pay: -5, tax: 2",
        "age: ?, job: cook, pay: -5, tax: 7.5",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["ages"]}, "Did you mean 'age'"),
        ({"columns": {"job": "pilots"}}, "Did you mean 'pilot'"),
        ({"columns": {"age": "old"}}, "holds numbers"),
        ({"columns": 5}, "sees only 4"),
        ({"columns": []}, "is empty"),
        ({"parts": 3}, "2 columns cannot be split into 3"),
    ],
)
def test_columns_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        feature_trigger(ROWS, LABELS[:2], form=TABLE, **options)
