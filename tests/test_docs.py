"""The manual's commands and code run, its generated pages are current, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fljax.study import yaml_file
from fljax.study.study import load_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_page_of_the_study_file_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "write_study_file.py"))["page"]()
    assert (ROOT / "docs" / "study-file.md").read_text(encoding="utf-8") == page, "Run `make docs`."


@EACH_PAGE
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_help_and_version_do_not_wait_for_jax():
    program = "import sys, fljax.cli; sys.exit(bool({'jax', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
@pytest.mark.longest
def test_commands_and_code(tmp_path, monkeypatch, fljax_cli, published):
    """`sh` and `python` blocks run, page after page in one folder; a block whose first line names a file is saved.

    `console` blocks are for what takes hours or needs another machine. Their studies are validated and not trained.
    """
    pytest.importorskip("tensorboardX")
    for source in ("timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"):
        published(source)
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
            if named := re.match(r"# (\w+\.(?:py|yaml))\n", text):
                Path(named[1]).write_text(text)
            elif kind == "yaml":
                assert load_study(yaml_file.parse(text)).cells
            elif kind == "python":
                exec(compile(text, page.name, "exec"), {"__name__": "example"})
            elif kind == "sh":
                for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
                    done = fljax_cli(*words[: words.index(">") if ">" in words else None])
                    assert (program, done.returncode) == ("fljax", 0), done.stderr
                    if ">" in words:
                        Path(words[-1]).write_text(done.stdout)
            elif kind == "console":
                for line in re.findall(r"fljax (?:run|fit) (.*?)(?= --| &| #|$)", text, re.M):
                    assert fljax_cli("plan", *shlex.split(line)).returncode == 0
