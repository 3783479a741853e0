import csv
import itertools
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from fljax.errors import InputError
from fljax.report import headline, write_report
from fljax.report.csv_text import to_csv, unguard
from fljax.report.figures import gallery
from fljax.report.figures.drawing import rule_styles
from tests.report.studies import cells, study, sweep

LABELS = ["a_b & <i>50%", "$x$", "=1+1", "a|b", "../x", "_[y]*", "\\emph{z} #1 ~^", "$\\bad{$", "α é 中"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.texts.append(data)


def weights(cell):
    rows = [(number, client, client == 2, client / 3) for number in (1, 2, 3) for client in range(3)]
    return pd.DataFrame(rows, columns=["round", "client", "malicious", "weight"])


def full_study(rules, attacks, values=("$v$", "<b>")):
    random, frames = np.random.default_rng(0), []
    for value, attack in itertools.product(values, ["none", "badnets", *attacks]):
        results = {rule: random.uniform(0.2, 0.9, 2).tolist() for rule in rules}
        results[rules[-1]][0] = "diverged"
        rates = dict(asr=0.3, ttlr=0.4) if attack in ("none", "badnets") else {}
        if attack == "badnets":
            rates |= dict(lifespan=1, lifespan_censored=True, attack_start=2, attack_stop=3, tpr=0.5)
        frames.append(cells(results, attack=attack, dataset="../d_1", ece=0.1, **rates, **{"a.b_c": value}))
    data = study(*frames, axes=["a.b_c"], class_mix=lambda cell: np.eye(3), client_weights=weights)
    data.trigger = lambda cell: (["a " * 20], ["a " * 20 + LABELS[6]])
    learned = data.cells[data.cells["aggregator"] == rules[0]]
    data.facts["seen_in_fitting"] = (learned["attack"] == "badnets").astype(object).set_axis(learned["cell"])
    data.title = "<script>title</script>"
    return data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    data = full_study(LABELS, [LABELS[0]], values=["<b>"])
    return write_report(data, tmp_path_factory.mktemp("labels") / "report", versus=LABELS[0]).parent


def test_the_page_is_self_contained_and_labels_stay_text(folder):
    page = Page((folder / "index.html").read_text("utf-8"))
    assert not page.tags & {"script", "link", "i", "b"}
    assert {*LABELS, "<script>title</script>"} <= set(page.texts)
    files = {link for link in page.links if not link.startswith(("#", "data:image/png"))}
    written = {*files, "index.html", ".written.json"}
    assert {path for path in folder.parent.rglob("*") if path.is_file()} == {folder / name for name in written}
    assert all(re.fullmatch(r"(tables|figures)/[a-z_0-9]+\.[a-z]+", name) for name in files)
    for kind in ("heat_map", "learning", "class_mix", "worst_case", "asr", "backdoor", "weights"):
        assert (folder / f"figures/{kind}.pdf").read_bytes().startswith(b"%PDF")
        assert (folder / f"figures/{kind}.png").read_bytes().startswith(b"\x89PNG")


def test_labels_stay_text_in_markdown_and_csv(folder):
    page = Page(MarkdownIt().enable("table").render((folder / "tables/accuracy.md").read_text("utf-8")))
    assert set(LABELS) <= set(page.texts)
    rules = [row["aggregator"] for row in csv.DictReader((folder / "tables/ranks.csv").read_text("utf-8").splitlines())]
    assert "'=1+1" in rules
    assert set(map(unguard, rules)) == set(LABELS)


def test_csv_numbers():
    frame = pd.DataFrame({"x": [0.1 + 0.2, 3.0, np.nan, -1e-20], "=y": ["-1", None, "'@", True]})
    assert to_csv(frame) == "x,'=y\n0.30000000000000004,'-1\n3,\n,''@\n-1e-20,true\n"
    assert to_csv(pd.DataFrame({"x": ["a;=b", "a\t=b", "a\r=b"]})) == 'x\n"a;=b"\n"a\t=b"\n"a\r=b"\n'


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(folder, tmp_path, drawn):
    long = write_report(study(cells({f"[{n}]": ["failed"] for n in range(45)})), tmp_path / "long").parent
    tables = [*(folder / "tables").glob("*.tex"), long / "tables/ledger.tex"]
    body = "\\clearpage\n".join(path.read_text("ascii") for path in tables)
    assert r"a\_b \& \textless{}i\textgreater{}50\%" in body
    assert r"\begin{longtable}" in body
    start = r"\documentclass{article}\usepackage{booktabs,graphicx,longtable}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{start}\n{body}\\end{{document}}\n")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]


def shown_texts(figure):
    """The texts of a figure, without the tick labels beyond its axes' limits."""
    hidden = set()
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = sorted(axis.get_view_interval())
        inside = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        hidden |= set(axis.findobj(Text)) - {axis.label, *(text for tick in inside for text in tick.findobj(Text))}
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text() and text not in hidden]


@pytest.mark.slow
@pytest.mark.parametrize(("rules", "attacks"), [(5, 2), (20, 10)])
def test_no_label_overlaps_another_or_is_clipped(rules, attacks, tmp_path, drawn):
    names = [*LABELS[:4], "geometric_median (pre=[arc, nnm], f=3)", *(f"centered_clipping {n}" for n in range(15))]
    write_report(full_study(names[:rules], [f"fang_trimmed_mean {n}" for n in range(attacks)]), tmp_path)
    assert "along_axis" in drawn
    check_labels(drawn)


@pytest.mark.slow
def test_nor_in_a_sweep_that_is_still_running(tmp_path, drawn):
    outcomes = {"none": [0.9], "badnets": [0.8, "diverged", "incomplete", 0.1], "x": [0.7, "failed", 0.5, "diverged"]}
    results = dict.fromkeys(["fedavg", "geometric_median (pre=[arc, nnm], f=3)", *LABELS[:3]], outcomes)
    frames = [sweep(results, fractions=(0.05, 0.1, 0.2, 0.45), **{"partition.alpha": x}) for x in (0.01, 0.3, 100)]
    pictures = np.zeros((4, 8, 8, 3), np.uint8)
    data = study(*itertools.chain(*frames), axes=["attackers.fraction", "partition.alpha"])
    data.trigger = lambda cell: (pictures, pictures + 1)
    write_report(data, tmp_path)
    check_labels({name: drawn[name] for name in ("along_axis_1", "along_axis_2", "worst_by_axes", "triggers")})


def check_labels(drawn):
    for name, figure in drawn.items():
        with gallery.house_style():
            figure.draw_without_rendering()
            boxes = {text: text.get_window_extent() for text in shown_texts(figure)}
        for text, box in boxes.items():
            assert all(figure.bbox.contains(*corner) for corner in box.corners()), (name, text)
        upright = [text for text in boxes if text.get_rotation() % 90 == 0]
        assert not [(a, b) for a, b in itertools.combinations(upright, 2) if boxes[a].overlaps(boxes[b])], name


def test_figures_keep_labels_and_mark_what_was_seen_in_fitting(tmp_path, drawn):
    write_report(full_study(["_a", "$b$"], ["x"]), tmp_path)
    assert [text.get_text() for text in drawn["along_axis"].legends[0].get_texts()] == ["_a", "$b$"]
    titles = [axes.get_title() for axes in drawn["weights_1"].axes[:3]]
    assert titles == ["No attack", "BadNets\n(seen in fitting)", "x\n(not seen in fitting)"]
    assert drawn["weights_1"].axes[1].get_yticklabels()[0].get_text() == "2"
    assert pd.read_csv(tmp_path / "tables/accuracy.csv")["a.b_c"].tolist() == ["$v$"] * 6 + ["<b>"] * 6


def test_every_rule_has_a_style_of_its_own():
    styles = rule_styles(pd.DataFrame({"aggregator": map(str, range(40)), "reference": [True] + [False] * 39}))
    assert len({(style["color"], style["marker"]) for style in styles.values()}) == 40


EDGES = {
    "one cell": ([cells({"a": [0.5]})], "descriptive", {"heat_map", "learning"}),
    "no clean cell": ([cells({"a": [0.5, 0.6]}, attack="x")], "55.0 [0.0, 100.0]", {"heat_map", "learning"}),
    "nothing finished": ([cells({"a": ["incomplete"], "b": ["failed"]}, attack="badnets")], "No cell has", set()),
    "all diverged": (
        [cells({"a": ["diverged"] * 2, "b": ["diverged"] * 2}, attack=attack) for attack in ("none", "badnets")],
        "2 diverged",
        {"heat_map", "worst_case"},
    ),
    "nothing in common": ([cells({"a": [0.5, "failed"], "b": ["failed", 0.5]}, attack="x")], "left out", set()),
    "only a reference": ([cells({"oracle": [0.5]}, attack="x")], "oracle (reference)", {"heat_map", "learning"}),
}


@pytest.mark.parametrize("case", EDGES)
def test_any_study_can_be_reported(case, tmp_path, drawn):
    frames, words, figures = EDGES[case]
    data = study(*frames)
    text = "".join(Page(write_report(data, tmp_path, versus=data.cells["aggregator"][0]).read_text("utf-8")).texts)
    assert words in text
    assert not re.search(r"\bnan\b", text, re.IGNORECASE)
    assert set(drawn) == figures
    assert len(headline(data)) == 1


def test_the_number_of_figures_is_bounded_and_stale_files_go(tmp_path, drawn):
    data = study(*(cells({"a": [0.5]}, alpha=n) for n in range(8)), axes=["alpha"], rounds=False)
    assert "Only the first 6 of 8" in write_report(data, tmp_path).read_text("utf-8")
    assert (tmp_path / "figures/heat_map_2.pdf").exists()
    (tmp_path / "figures/mine.pdf").touch()
    write_report(study(cells({"a": [0.5]}), rounds=False), tmp_path)
    assert sorted(os.listdir(tmp_path / "figures")) == ["heat_map.pdf", "heat_map.png", "mine.pdf"]


def test_an_unknown_rule_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'krum'"):
        write_report(study(cells({"krum": [0.5]})), tmp_path / "report", versus="krumm")
    assert not (tmp_path / "report").exists()


def test_the_headline_needs_neither_jax_nor_matplotlib(request):
    code = (
        "import sys, fljax.report; from tests.report.studies import cells, study;"
        "fljax.report.headline(study(cells({'a': [0.5, 0.6]}))); print({'jax', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=request.config.rootpath).strip() == b"set()"
