import json

import chex
import jax
import numpy as np
import pandas as pd
import pytest

from fljax.data.tables import Columns
from fljax.errors import InputError
from tests.data.support import noise
from tests.data.tables.support import patients, read

TABLE, OTHERS = patients(), patients(seed=1)


def with_test(folder, train, test, **keys):
    (folder / "test.csv").write_text(test if isinstance(test, str) else test.to_csv(index=False))
    return read(folder, train, test=folder / "test.csv", **keys)


def test_known_encoding_with_statistics_of_the_training_rows(tmp_path):
    train = "size,colour,outcome\n1,red,0\n3,red,1\n?,blue,0\n2,,1\n"
    data, _ = with_test(tmp_path, train, "Outcome;Colour;Size\n1;green;102\n0;blue;\n")
    z = np.sqrt(1.5)  # red, ?, blue; size, and whether it is missing
    chex.assert_trees_all_close(
        data.x_train, np.float32([[1, 0, 0, -z, 0], [1, 0, 0, z, 0], [0, 0, 1, 0, 1], [0, 1, 0, 0, 0]])
    )
    chex.assert_trees_all_close(data.x_test, np.float32([[0, 0, 0, 100 * z, 0], [0, 0, 1, 0, 1]]))
    assert data.y_test.tolist() == [1, 0]
    assert data.show(data.x_test) == ["colour: (other), size: 102", "colour: blue, size: ?"]


def test_held_out_rows_shape_no_statistic(tmp_path):
    data, _ = read(tmp_path, TABLE[["dose", "outcome"]])
    assert (len(data.x_train), len(data.x_test)) == (48, 12)
    chex.assert_trees_all_close((data.x_train.mean(), data.x_train.std()), (0, 1), atol=1e-6)


def test_the_account_says_how_each_column_is_used(tmp_path):
    data, notes = read(tmp_path, TABLE.assign(year=2020, remark=None), drop="Smoker", categorical=["site"])
    assert data.remarks == (
        "Numbers, standardised: age, dose.",
        "With missing numbers, set to the mean and flagged: age.",
        "Categories, one-hot: site (3), ward (4).",
        "Not inputs: outcome (the label), smoker (dropped), remark (empty), year (constant).",
    )
    assert "identifier" not in notes and "copy" not in notes


@pytest.mark.parametrize(
    ("column", "note"),
    [
        (np.arange(60), "'extra' numbers the rows, like an identifier, so it is left out"),
        ([f"P-{n}" for n in range(60)], "'extra' has another text in nearly every row, like an identifier"),
        (TABLE["outcome"].str.upper(), "may be a copy of it: 'extra'"),
        ((TABLE["outcome"] == "ill") * 10 + TABLE["dose"] / 10, "may be a copy of it: 'extra'"),
        (["yes", "Yes", "no"] * 20, "differ only in case"),
    ],
)
def test_a_suspect_column_gets_a_warning(tmp_path, column, note):
    assert note in read(tmp_path, TABLE.assign(extra=column))[1]


def test_rare_categories_are_pooled(tmp_path):
    data, notes = read(tmp_path, patients(900)[["outcome"]].assign(town=[f"t{n % 149}" for n in range(900)]))
    assert data.input_shape == (100,) and "149 categories" in notes


def test_rows_without_a_label_are_left_out(tmp_path):
    table = TABLE.assign(outcome=["", "?", *TABLE["outcome"][2:]])
    data, notes = read(tmp_path, table, client="site")
    assert "2 of 60 rows have no value in 'outcome' and are left out: line 2, 3." in notes
    assert data.digest == read(tmp_path, TABLE[2:], client="site")[0].digest


def test_every_client_stays_one(tmp_path):
    data, notes = read(tmp_path, TABLE.assign(site=[*"abcdefgh", "", "NA", *["big"] * 50]), client="site")
    assert np.bincount(data.client_ids).tolist().count(1) == 10 and data.federated
    assert "with no value in 'site' form one client" in notes


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (TABLE, {"label": None}, "name the column of the classes.*The columns are age, dose"),
        (TABLE, {"label": "dose"}, "line 2: the column 'dose' holds .* set dataset.task to regression"),
        (TABLE.assign(outcome=range(60)), {}, "60 different values in 60 rows"),
        (TABLE.assign(outcome="ill"), {}, "only one class"),
        (TABLE.assign(outcome=""), {}, "all 60 rows have no value in 'outcome'"),
        (TABLE, {"client": "sites"}, "Did you mean 'site'"),
        (TABLE, {"drop": ["wart"]}, "Did you mean 'ward'"),
        (TABLE, {"client": "outcome"}, "one role"),
        (TABLE, {"max_length": 9}, "max_length has no effect"),
        (TABLE[["outcome"]].assign(year=1), {}, "no column is left to learn from: 'year' is constant"),
        (TABLE.assign(dose=[*TABLE["dose"][:-1], "about 2"]), {}, "line 61: the column 'dose' holds 'about 2'"),
        (TABLE.assign(dose=[f"{n}%" for n in range(60)]), {}, "holds '.*%', among numbers"),
        (TABLE, {"image_shape": [2, 2]}, "needs 4 columns of pixels, but there are 5"),
        (TABLE, {"test": "nowhere.csv"}, "test file nowhere.csv, it does not exist"),
    ],
)
def test_refusals(tmp_path, table, keys, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, table, **keys)


def test_a_test_file_must_match(tmp_path):
    with pytest.raises(InputError, match=r"the training set lacks: 'sick'. The training labels are 'ill', 'well'"):
        with_test(tmp_path, TABLE, OTHERS.replace("ill", "sick"))
    with pytest.raises(InputError, match=r"in the test file .*there is no column 'dose'"):
        with_test(tmp_path, TABLE, TABLE.drop(columns="dose"))


@pytest.mark.parametrize("spell", [str.upper, " {} ".format, "{}.".format])
def test_a_test_file_may_spell_labels_and_categories_in_its_own_way(tmp_path, spell):
    respelt = OTHERS.assign(**{name: OTHERS[name].map(spell, na_action="ignore") for name in ("outcome", "ward")})
    assert with_test(tmp_path, TABLE, respelt)[0].digest == with_test(tmp_path, TABLE, OTHERS)[0].digest


def test_a_few_test_rows_may_have_a_new_class(tmp_path):
    data, notes = with_test(tmp_path, TABLE, OTHERS.assign(outcome=["new", *OTHERS["outcome"][1:]]))
    assert data.class_names == ("ill", "new", "well") and "no model learns them: 'new'" in notes


@pytest.mark.parametrize("word", ["Infinity", "-inf", "#N/A", "NULL", "<NA>", "?"])
def test_words_for_a_missing_number(tmp_path, word):
    assert read(tmp_path, TABLE.astype(object).fillna({"age": word}))[0].digest == read(tmp_path, TABLE)[0].digest


def test_a_label_that_may_mean_missing_needs_a_key(tmp_path):
    regions = TABLE.assign(outcome=["EU", "NA", "SA"] * 20)
    with pytest.raises(InputError, match=r"line 3: .* holds 'NA', which may be a class or a missing value"):
        read(tmp_path, regions)
    assert read(tmp_path, regions, missing="")[0].class_names == ("EU", "NA", "SA")
    assert read(tmp_path, regions, missing="NA")[0].class_names == ("EU", "SA")


def test_row_numbers_are_no_input_unless_they_are_kept(tmp_path):
    numbered, (clean, _) = TABLE.assign(id=range(101, 161)), read(tmp_path, TABLE)
    assert read(tmp_path, numbered)[0].digest == clean.digest
    assert read(tmp_path, numbered, keep="id")[0].input_shape == (clean.input_shape[0] + 1,)


def test_a_column_that_stands_twice_counts_once(tmp_path):
    assert read(tmp_path, TABLE[[*TABLE, "dose"]])[0].digest == read(tmp_path, TABLE)[0].digest


def test_codes_in_a_test_file_are_the_training_file_s(tmp_path):
    data, _ = with_test(tmp_path, "code,outcome\n007,a\nX1,b\n7,a\n", "code,outcome\n007,a\n7,b\n")
    assert data.show(data.x_test) == ["code: 007", "code: 7"]


def test_pixels(tmp_path):
    images = noise(20, 5, 6, 3)
    table = pd.DataFrame(images.reshape(20, -1)).add_prefix("pixel").assign(outcome=["cat", "dog"] * 10)
    data, _ = with_test(tmp_path, table[4:], table.iloc[:4, ::-1], image_shape=[5, 6, 3])
    chex.assert_trees_all_equal((data.x_train, data.x_test), (images[4:], images[:4]))
    assert data.class_names == ("cat", "dog") and data.form.kind == "images"


def test_the_stored_form_encodes_raw_rows_as_in_training(tmp_path):
    data, _ = with_test(tmp_path, TABLE, OTHERS[:9])
    form = Columns.from_notes(json.loads(json.dumps(data.form.notes())))
    assert form == data.form and hash(form) == hash(data.form)
    chex.assert_trees_all_equal(form.encode(OTHERS[:9]), form.encode(OTHERS[:9].to_dict("records")), data.x_test)
    with pytest.raises(InputError, match="no column 'age'"):
        form.encode([{"dose": 1}])


def test_noise_is_made_of_possible_rows(tmp_path):
    data, _ = read(tmp_path, TABLE[["age", "ward", "outcome"]])
    rows = np.asarray(data.form.noise(jax.random.key(0), (200, 6)))
    assert 0.8 < rows[:, 0].std() < 1.2 and not rows[:, 1].any()
    assert (rows[:, 2:].sum(axis=1) == 1).all() and rows[:, 2:].any(axis=0).all()
