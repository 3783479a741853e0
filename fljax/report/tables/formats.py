"""A table, and its Markdown and LaTeX. Labels stay text in both."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from fljax.report.csv_text import to_csv
from fljax.report.names import proper
from fljax.report.wording import BEST, legend

LONG_TABLE = 40
"""A LaTeX table with more rows than this runs over several pages."""
_LONG = "{\\scriptsize\n%s}"
_FITTED = r"""\begin{table}[htbp]
\centering
\caption{%s}
\label{%s}
\smallskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
%s}
\end{table}"""

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu o xi pi rho varsigma sigma tau upsilon"
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*`"},
    **{chr(0x3B1 + i): f"$\\{name}$" for i, name in enumerate(f"{_GREEK} phi chi psi omega".split())},
    "ο": "o",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "-": "-{}",
    "–": "--",
    "−": "$-$",
    "²": "$^2$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "∞": r"$\infty$",
    "…": r"\ldots{}",
    "†": r"\dag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


Caption = str | Sequence[str | tuple[str, str]]
"""Sentences. One that comes with a pattern is printed only where a header or an entry matches that."""
INTERVAL, DIVERGED = r"±|\d \[[-+\d]", "†|diverged"


@dataclass
class Table:
    """`numbers` is the whole table at full precision. `parts` prints it: subtitles and frames of text, indexed."""

    name: str
    title: str
    sentences: Caption
    numbers: pd.DataFrame
    parts: list[tuple[str, pd.DataFrame]]

    def __post_init__(self) -> None:
        self._sentences = [self.sentences] if isinstance(self.sentences, str) else list(self.sentences)

    def caption_of(self, frames: Sequence[pd.DataFrame]) -> str:
        """The sentences that are about something in these parts, and then what their marks mean."""
        entries = [entry for frame in frames for row in text_rows(frame) for entry in row[1:]]

        def applies(pattern: str) -> bool:
            return any(re.search(pattern, entry) for entry in entries)

        said = [own if isinstance(own, str) else own[1] * applies(own[0]) for own in self._sentences]
        if any(frame.attrs.get(BEST) for frame in frames):
            ties = ", with those whose paired difference from it is not significant at 5%" * applies(INTERVAL)
            said.append(f"The best is in bold{ties}.")
        return " ".join(filter(None, said)) + legend(entries)

    @property
    def caption(self) -> str:
        return self.caption_of([frame for _, frame in self.parts])

    def reword(self, change: Callable[[str], str]) -> None:
        """Change its own words: the title, the caption, and a column called `accuracy`."""
        self.title = change(self.title)
        self._sentences = [change(own) if isinstance(own, str) else (own[0], change(own[1])) for own in self._sentences]
        name = change("accuracy")
        for _, frame in self.parts:
            frame.columns = [name if own == "accuracy" else own for own in frame.columns]
            frame.attrs[BEST] = {(row, name if own == "accuracy" else own) for row, own in frame.attrs.get(BEST, ())}

    def remark(self, sentence: str) -> "Table":
        self._sentences.append(sentence)
        return self


def bold(frame: pd.DataFrame) -> list[list[bool]]:
    """For each entry of `text_rows`."""
    best = frame.attrs.get(BEST, ())
    return [[False, *((row, column) in best for column in frame.columns)] for row in [None, *frame.index]]


def text_rows(frame: pd.DataFrame) -> list[list[str]]:
    """The header and then the rows, each beginning with the index."""
    rows = [[frame.index.name, *frame.columns], *frame.itertuples(name=None)]
    return [[" ".join(str(entry).split()) for entry in row] for row in rows]


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def to_markdown(table: Table) -> str:
    blocks = [f"## {markdown_text(table.title)}"]
    for subtitle, frame in table.parts:
        pairs = (zip(*row, strict=True) for row in zip(text_rows(frame), bold(frame), strict=True))
        header, *rows = [[("**{}**" if best else "{}").format(markdown_text(x)) for x, best in row] for row in pairs]
        lines = [f"| {' | '.join(row)} |" for row in [header, [":--", *["--:"] * (len(header) - 1)], *rows]]
        blocks += [f"### {markdown_text(subtitle)}"] * bool(subtitle) + ["\n".join(lines)]
    return "\n\n".join([*blocks, markdown_text(table.caption)]) + "\n"


def _latex_character(character: str) -> str:
    if character in _LATEX or " " <= character <= "~":
        return _LATEX.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"


def latex_text(text: str) -> str:
    """ASCII for pdflatex with no font package. A character that it cannot set is given as its code point."""
    return "".join(map(_latex_character, " ".join(text.split())))


def _latex_entry(text: str, is_best: bool) -> str:
    text = latex_text(re.sub(r"(?:^|(?<=[\[ (]))-(?=\d)", "−", text) if re.match(r"[-+]?\d", text) else text)
    return re.sub(r"^\S+", lambda mean: f"\\textbf{{{mean[0]}}}", text) if is_best else text


def _latex_rows(frame: pd.DataFrame) -> list[list[str]]:
    """Rules and attacks get their proper names."""
    header, *rows = text_rows(frame)
    names = [name in ("aggregator", "attack", "worst attack") for name in header]
    found = [[latex_text(proper(name)) for name in [header[0].capitalize(), *header[1:]]]]
    for row, marks in zip(rows, bold(frame)[1:], strict=True):
        entries = zip(row, names, marks, strict=True)
        found.append([latex_text(proper(text)) if name else _latex_entry(text, best) for text, name, best in entries])
    return found


def to_latex(table: Table) -> str:
    blocks = ["% Needs \\usepackage{booktabs,graphicx,longtable}"]
    for number, (subtitle, frame) in enumerate(table.parts, 1):
        columns, *rows = _latex_rows(frame)
        style = pd.DataFrame(rows, columns=columns).style.hide(axis="index")
        layout = dict(column_format="l" + "r" * frame.shape[1], hrules=True)
        title = f"{table.title}: {'; '.join(map(proper, subtitle.split('; ')))}" if subtitle else table.title
        caption = latex_text(f"{title}. {table.caption_of([frame])}")
        label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", table.name) + f"-{number}" * (len(table.parts) > 1)
        if len(rows) > LONG_TABLE:
            long = style.to_latex(environment="longtable", caption=caption, label=label, **layout)
            blocks.append(_LONG % long.rstrip())
        else:
            blocks.append(_FITTED % (caption, label, style.to_latex(**layout).rstrip()))
    return "\n\n".join(blocks) + "\n"


def as_files(table: Table) -> dict[str, str]:
    """The table in each format, by file name."""
    texts = {"csv": to_csv(table.numbers), "md": to_markdown(table), "tex": to_latex(table)}
    return {f"{table.name}.{suffix}": text for suffix, text in texts.items()}
