"""A table, and its Markdown and LaTeX. Labels stay text in both."""

import re
import unicodedata
from dataclasses import dataclass

import pandas as pd

from fljax.report.csv_text import to_csv

LONG_TABLE = 40
"""A LaTeX table with more rows than this runs over several pages."""
_LONG = "{\\scriptsize\n%s}"
_FITTED = r"""\begin{table}[htbp]
\centering
\caption{%s}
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


@dataclass
class Table:
    """`numbers` is the whole table at full precision. `parts` prints it: subtitles and frames of text, indexed."""

    name: str
    title: str
    caption: str
    numbers: pd.DataFrame
    parts: list[tuple[str, pd.DataFrame]]


def text_rows(frame: pd.DataFrame) -> list[list[str]]:
    """The header and then the rows, each beginning with the index."""
    rows = [[frame.index.name, *frame.columns], *frame.itertuples(name=None)]
    return [[" ".join(str(entry).split()) for entry in row] for row in rows]


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def to_markdown(table: Table) -> str:
    blocks = [f"## {markdown_text(table.title)}"]
    for subtitle, frame in table.parts:
        header, *rows = [[markdown_text(entry) for entry in row] for row in text_rows(frame)]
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


def to_latex(table: Table) -> str:
    blocks = ["% Needs \\usepackage{booktabs,graphicx,longtable}"]
    for subtitle, frame in table.parts:
        header, *rows = [list(map(latex_text, row)) for row in text_rows(frame)]
        style = pd.DataFrame(rows, columns=header).style.hide(axis="index")
        layout = dict(column_format="l" + "r" * frame.shape[1], hrules=True)
        title = f"{table.title}: {subtitle}" if subtitle else table.title
        caption = latex_text(f"{title}. {table.caption}")
        if len(rows) > LONG_TABLE:
            blocks.append(_LONG % style.to_latex(environment="longtable", caption=caption, **layout).rstrip())
        else:
            blocks.append(_FITTED % (caption, style.to_latex(**layout).rstrip()))
    return "\n\n".join(blocks) + "\n"


def as_files(table: Table) -> dict[str, str]:
    """The table in each format, by file name."""
    texts = {"csv": to_csv(table.numbers), "md": to_markdown(table), "tex": to_latex(table)}
    return {f"{table.name}.{suffix}": text for suffix, text in texts.items()}
