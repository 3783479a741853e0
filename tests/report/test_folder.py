"""A report deletes and overwrites only what a report wrote."""

import pytest

from fljax.report.folder import WRITTEN, replace_report


def held(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != WRITTEN)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_only_the_last_report_s_untouched_files_are_deleted(tmp_path):
    replace_report(tmp_path, {"tables/gone.csv": "1", "tables/edited.tex": "1", "figures/again.pdf": b"1"})
    (tmp_path / "tables/edited.tex").write_text("mine")
    (tmp_path / "figures/own.pdf").write_text("mine")
    replace_report(tmp_path, {"figures/again.pdf": b"2"})
    assert held(tmp_path) == {"tables/edited.tex": "mine", "figures/own.pdf": "mine", "figures/again.pdf": "2"}


def test_an_edit_under_the_report_s_own_name_is_kept_beside_it(tmp_path):
    replace_report(tmp_path, {"tables/a.tex": "1"})
    for number in (1, 2):
        (tmp_path / "tables/a.tex").write_text(f"edit {number}")
        with pytest.warns(UserWarning, match=f"tables/a.kept{number}.tex"):
            replace_report(tmp_path, {"tables/a.tex": "1"})
    assert held(tmp_path) == {"tables/a.tex": "1", "tables/a.kept1.tex": "edit 1", "tables/a.kept2.tex": "edit 2"}


def test_without_its_record_a_report_deletes_nothing(tmp_path):
    replace_report(tmp_path, {"tables/a.csv": "1"})
    (tmp_path / WRITTEN).write_text("{")
    replace_report(tmp_path, {"tables/b.csv": "2"})
    assert held(tmp_path) == {"tables/a.csv": "1", "tables/b.csv": "2"}
