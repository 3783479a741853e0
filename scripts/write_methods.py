"""Write docs/methods.md from the docstrings and signatures of the built-in methods."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from fljax.aggregators import AGGREGATORS, PRE_AGGREGATORS
from fljax.aggregators.base import Rule
from fljax.aggregators.requires import describe
from fljax.attacks import ATTACKS
from fljax.attacks.base import Attack, DataAttack
from fljax.inputs import TABLE, Taker
from fljax.registry import Component

PAGE = Path(__file__).parent.parent / "docs" / "methods.md"

OPENING = """\
# Methods

<!-- Generated from the docstrings by `python scripts/write_methods.py`. Edit those, not this page. -->

Every built-in aggregator, pre-aggregator and attack. A round has n updates x₁, …, xₙ of d coordinates each, and the
server assumes that at most f are malicious. An update is a local model minus the global model.

In a study file, write a method as its name or as `{name: NAME, OPTION: VALUE}`. In Python, import it from
`fljax.aggregators` or `fljax.attacks`; the examples leave that import out. The tests run every example.

"Is given" lists what the engine [supplies](#inputs) to the function. "Exempt from" names a property of
`fljax check` that the method is not meant to have. What a method records, such as a `score`, is a column of
`Results.clients`. [Published behaviour](reproduced.md) says which of their papers' findings were reproduced."""

UPDATE_ATTACKS = """\
An update attack replaces the malicious clients' updates after local training. Those that read the honest updates leave
out the invalid ones. With one honest update the deviation is 0; with none, the attackers' own updates stand in."""

DATA_ATTACKS = """\
A data attack changes each batch of a malicious client, after augmentation and before normalisation. In a study,
`then:` adds ways of training, such as `pgd`, and an update attack."""

INPUTS = """\
A function asks for one of these by naming it as a parameter, and the engine computes only what is asked for. An
"update" is shaped like one client's update: a pytree, or under `flat=True` a vector."""


def _text(docstring: str) -> str:
    """Prose as Markdown, in which `*`, `<` and `|` would otherwise mean something outside code spans."""
    pieces = re.split(r"(`[^`]*`)", docstring)
    return "".join(piece if piece.startswith("`") else re.sub(r"[*<|]", r"\\\g<0>", piece) for piece in pieces)


def _sections(component: Component) -> dict[str, str]:
    """The docstring's prose under "", and its indented sections under their titles."""
    pattern = r"^(Args|Examples):\n((?:(?:    .*)?(?:\n|\Z))+)"
    docstring = inspect.getdoc(component.fn) or ""
    found = {title: textwrap.dedent(body).strip() for title, body in re.findall(pattern, docstring, re.MULTILINE)}
    return {"": re.sub(pattern, "", docstring, flags=re.MULTILINE).strip(), **found}


def _options(component: Component, arguments: str) -> str:
    entries = re.findall(r"^(\w+): (.*(?:\n +.*)*)", arguments, re.MULTILINE)
    meanings = {name: _text(" ".join(meaning.split())) for name, meaning in entries}
    lines = ["| option | default | meaning |", "|---|---|---|"]
    for name, option in component.options.items():
        lines.append(f"| `{name}` | `{json.dumps(option.dump(option.default))}` | {meanings.get(name, '')} |")
    return "\n".join(lines) if component.options else ""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _facts(component: Component) -> str:
    facts = {
        "Condition": _text(describe(component.requires)) if isinstance(component, Rule) else "",
        "Data": ", ".join(component.kinds or ["any kind"]) if isinstance(component, DataAttack) else "",
        "Other names": _code(component.aliases),
        "Is given": _code(component.needs),
        **{f'Exempt from "{name}"': _text(reason) for name, reason in component.exempt.items()},
    }
    return "\n".join(f"- {title}: {fact}" for title, fact in facts.items() if fact)


def _entry(component: Component) -> list[str]:
    sections = _sections(component)
    example = f"```pycon\n{sections['Examples']}\n```" if "Examples" in sections else ""
    options = _options(component, sections.get("Args", ""))
    return [f"### {component.name}", _text(sections[""]), _facts(component), options, example]


def _chapter(title: str, opening: str, components: Iterable[Component]) -> list[str]:
    ordered = sorted(components, key=lambda component: component.name)
    index = "\n".join(f"| [{c.name}](#{c.name}) | {_text(c.summary)} |" for c in ordered)
    entries = [block for component in ordered for block in _entry(component)]
    return [f"## {title}", opening, f"| name | summary |\n|---|---|\n{index}", *entries]


def _inputs() -> list[str]:
    def kinds(takers: Taker) -> list[str]:
        return [str(taker.name).lower().replace("pre_", "pre-").replace("_", " ") for taker in takers]

    lines = ["| parameter | type | value | given to | extra cost |", "|---|---|---|---|---|"]
    for name, row in TABLE.items():
        takers = ", ".join(kinds(row.takers))
        lines.append(f"| `{name}` | `{row.type}` | {row.meaning} | {takers} | {row.cost} |")
    return ["## Inputs", INPUTS, "\n".join(lines)]


def page() -> str:
    blocks = [
        OPENING,
        *_chapter("Aggregators", "", AGGREGATORS),
        *_chapter("Pre-aggregators", "An aggregator takes a chain of these, as in `pre: [arc, nnm]`.", PRE_AGGREGATORS),
        *_chapter("Update attacks", UPDATE_ATTACKS, (a for a in ATTACKS if isinstance(a, Attack))),
        *_chapter("Data attacks", DATA_ATTACKS, (a for a in ATTACKS if isinstance(a, DataAttack))),
        *_inputs(),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
