import bz2
import csv
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax import delimited
from fljax.data.loading import is_table
from fljax.data.reading import Reading
from fljax.data.tables.files import read_frame
from fljax.errors import InputError
from tests.data.support import zipped
from tests.data.tables.support import patients, read

TABLE = patients()
CLEAN = TABLE.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def lines(*parts):
    return "\n".join(parts) + "\n"


SAME = {
    "no suffix": CLEAN,
    "under comments.csv": f"# made by us, in 2024\n# columns: {HEADER}\n{CLEAN}",
    "write.table of R.txt": patients().to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "decimal commas.csv": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas.csv": TABLE.to_csv(index=False, decimal=","),
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t"),
    "bars.txt": TABLE.to_csv(index=False, sep="|"),
    "bom.csv": "\ufeff" + TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "title.csv": lines("Outcome of the trial", "", "outcome,,,,,", HEADER, *ROWS),
    "excel.csv": "sep=;\n" + TABLE.to_csv(index=False, sep=";"),
    "blank rows.csv": lines(HEADER, "  ", *ROWS[:9], ",,,,,", *ROWS[9:], "", ""),
    "two files joined.csv": lines(HEADER, *ROWS[:9], HEADER, *ROWS[9:]),
    "trailing separators.csv": lines(HEADER + ",", *(row + "," for row in ROWS)),
    "trailing in rows.csv": lines(HEADER, *(row + "," * (n % 3) for n, row in enumerate(ROWS))),
    "spaces.csv": TABLE.to_csv(index=False, sep=";", na_rep="?").replace(";", "; "),
    "r.csv": TABLE.to_csv(na_rep="NA").replace("True", "TRUE").replace("False", "FALSE"),
    "reversed.csv": TABLE.iloc[:, ::-1].to_csv(index=False),
    "decomposed.csv": CLEAN.replace("ü", "u\u0308"),
    "table.csv.gz": gzip.compress(CLEAN.encode()),
    "table.csv.bz2": bz2.compress(CLEAN.encode()),
    "table.csv.xz": lzma.compress(CLEAN.encode()),
    "table.csv.zip": zipped({"table.csv": CLEAN}),
    "table.parquet": TABLE.to_parquet(),
    "typed.parquet": TABLE.astype({"age": "Int64", "ward": "category", "site": float}).set_index("site").to_parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it_is_the_same_dataset(tmp_path, name):
    assert is_table(tmp_path / name)
    clean, other = (read(tmp_path, *file, client="site")[0] for file in [(CLEAN,), (SAME[name], name)])
    assert other.digest == clean.digest and other.class_names == ("ill", "well")


def test_another_encoding_than_unicode_must_be_named(tmp_path):
    with pytest.raises(InputError, match=r"not UTF-8 text.*encoding:"):
        read(tmp_path, CLEAN.encode("cp1252"))
    named, unicode = read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252"), read(tmp_path, CLEAN.encode("utf-16"))
    assert named[0].digest == unicode[0].digest == read(tmp_path, CLEAN)[0].digest


@pytest.mark.parametrize("separator", [",", "\t", "   "])
def test_a_table_without_a_header(tmp_path, separator):
    table = patients().drop(columns=["age", "ward"])
    rows = table.to_csv(index=False, header=False).replace(",", separator)
    with pytest.raises(InputError, match="set `header: false`"):
        read(tmp_path, rows, "rows.data", label="3")
    data, clean = read(tmp_path, rows, "rows.data", label="3", header=False)[0], read(tmp_path, table)[0]
    assert len(data.x_train) + len(data.x_test) == 60 and data.y_train.tolist() == clean.y_train.tolist()
    np.testing.assert_array_equal(np.sort(data.x_train, axis=1), np.sort(clean.x_train, axis=1))


def test_a_column_is_not_counted_from_the_end(tmp_path):
    with pytest.raises(InputError, match="The last is '5'"):
        read(tmp_path, lines(*ROWS), label="-1", header=False)


def test_a_faulty_json_line_is_named(tmp_path):
    with pytest.raises(InputError, match="line 61 is not a JSON record"):
        read(tmp_path, patients().to_json(orient="records", lines=True) + "{oops\n", "rows.jsonl")


def test_a_lone_quote_swallows_no_row(tmp_path):
    texts = ['"Stop, she said', *(f"line {number}" for number in range(8)), 'the end"']
    (path := tmp_path / "texts.tsv").write_text(lines("label\ttext", *(f"a\t{text}" for text in texts)))
    with pytest.warns(UserWarning, match="Quotes are read as plain text"):
        assert read_frame(path, ["text"], ["text"], Reading())["text"].tolist() == texts


def test_thousands_follow_the_decimal_mark(tmp_path):
    (path := tmp_path / "t.csv").write_text("age;dose\n1,5;1.200\n2;950\n")
    assert read_frame(path, ["dose"], [], Reading())["dose"].tolist() == [1200, 950]
    path.write_text("age;dose\n1;1.200\n2;950\n")
    assert read_frame(path, ["dose"], [], Reading(decimal="."))["dose"].tolist() == [1.2, 950]


def test_a_wrong_column_is_refused_before_the_rest_is_read(tmp_path):
    with pytest.raises(InputError, match="there is no column 'result'"):
        read(tmp_path, lines(HEADER, *ROWS * 100).encode() + b"\xff", label="result")


def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_UNPACKED", 2**20)
    with pytest.raises(InputError, match="it unpacks to about"):
        read(tmp_path, gzip.compress(lines(HEADER, *ROWS * 12_000).encode(), 1), "table.csv.gz")


REFUSED = {
    "line 4 has 2 fields, but the table has 6 columns": lines(HEADER, *ROWS[:2], "1,2", *ROWS[2:]),
    "line 5 has 7 fields, but the table has 6 columns": lines("Title", HEADER, *ROWS[:2], "1,2,3,4,5,6,7", *ROWS),
    "line 62: unexpected end of data": CLEAN + '1,2,"east,True,1,ill\n',
    "two columns are named 'age'": CLEAN.replace("dose", "age"),
    "no column 'outcome'. Did you mean 'outcomes'": "Title\n" + SAME["semicolons.csv"].replace("outcome", "outcomes"),
    "no column 'outcome'. Choose from: age, dose, result": CLEAN.replace("outcome", "result"),
    "header and no rows": HEADER,
    "it is empty": "\ufeff\n",
    "line 2: .* holds '1.200', whose mark may stand for decimals": "age;dose;outcome\n1;1.200;a\n2;950;b\n",
    "line 2: .* holds '1,200', whose mark": lines("dose,outcome", *['"1,200",a', "950,b"] * 5),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, REFUSED[message])


@pytest.mark.parametrize("name", ["table.csv.gz", "table.csv.xz", "table.csv.zip", "table.parquet"])
def test_a_damaged_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read as a table"):
        read(tmp_path, SAME[name][:200], name)


def test_codes_keep_their_zeros_in_every_block_of_a_long_file(tmp_path):
    (tmp_path / "long.csv").write_text("code" + "".join(f",c{n}" for n in range(255)) + "\n")
    with (tmp_path / "long.csv").open("a") as file:
        file.writelines(code + ",1" * 255 + "\n" for code in ["007"] * 5000 + ["A1"])
    assert set(read_frame(tmp_path / "long.csv", ["code"], [], Reading())["code"]) == {"007", "A1"}


@given(st.lists(st.text('ab ,;\t"\n|'), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, texts, separator):
    path, texts = tmp_path_factory.mktemp("texts") / "texts.csv", [f"<{text}>" for text in texts]
    pd.DataFrame({"n": np.arange(len(texts)), "text": texts}).to_csv(path, sep=separator, index=False)
    frame = read_frame(path, ["text"], ["text"], Reading(quotes=True))
    assert frame["text"].tolist() == texts
    assert frame.index.tolist() == np.cumsum([2] + [1 + text.count("\n") for text in texts[:-1]]).tolist()
