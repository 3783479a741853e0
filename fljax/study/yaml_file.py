"""Reading YAML as version 1.2 means it, with limits, and with messages that point at a line."""

import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import yaml

from fljax.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with aliases expanded."""

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Refuses a file as soon as it passes a limit, or sets a key twice.

    YAML 1.1's scalars would make a text of `5e-4`, a date of the label `2024-01-31`, and a number of `10_20`.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"^(?:{form})$")) for tag, form in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        mark, alias = event.start_mark, isinstance(event, yaml.AliasEvent)
        if self._depth >= MAX_DEPTH:
            _refuse(mark, f"values are nested more than {MAX_DEPTH} deep")
        if not alias:
            self.anchors.pop(event.anchor, None)  # an anchor may be set again
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if alias and id(node) not in self._sizes:
            _refuse(mark, "an alias refers to the value that contains it")
        self._values += self._sizes[id(node)] if alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            _refuse(mark, f"with its aliases expanded, the file holds more than {MAX_VALUES:,} values")
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                _refuse(key.start_mark, "a key must be a plain word")
            if key.value in lines:
                _refuse(key.start_mark, f"'{key.value}' is also set on line {lines[key.value]}; keep one of them")
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))  # 010 is ten


def _refuse(mark: yaml.Mark, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _with_plain_spaces(text: str) -> str:
    """YAML forbids tabs. Indentation by tabs alone has one meaning, but tabs mixed with spaces have several."""
    indents = re.findall(r"^([ \t]+)[^\s#]", text, flags=re.MULTILINE)
    if any("\t" in indent for indent in indents) and any(" " in indent for indent in indents):
        line = next(n for n, line in enumerate(text.splitlines(), 1) if re.match(r" *\t\s*[^\s#]", line))
        raise InputError(f"line {line}: this line is indented with a tab, and others with spaces. Use spaces.")
    spaces = {"\t": "  ", "\N{NO-BREAK SPACE}": " "}  # the second comes with text pasted from a web page
    return re.sub(r"""("[^"\n]*"|'[^'\n]*')|[\t\xa0]""", lambda found: found[1] or spaces[found[0]], text)


def parse(text: str) -> Any:
    text = _with_plain_spaces(text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        context = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{where}{error.problem}{context}.") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # the last is for `!!bool maybe`
        raise InputError(f"this is not YAML text: {str(error).splitlines()[0]}.") from None


def read(path: Path) -> dict[str, Any]:
    """A file's settings. Errors do not repeat the file's name."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"is larger than {MAX_BYTES:,} bytes, which no study file needs. Is it the right file?")
    try:
        settings = parse(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if not isinstance(settings, dict):
        raise InputError("must hold settings as `key: value` lines, such as `model: mlp`.")
    return settings
