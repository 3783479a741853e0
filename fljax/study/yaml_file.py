"""Reading YAML as version 1.2 means it, with limits, and with messages that point at a line."""

import re
from pathlib import Path
from typing import Any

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
    """PyYAML follows version 1.1, in which `5e-4` is text, `010` is eight and `no` is false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"^(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _problem(f"values are nested more than {MAX_DEPTH} deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if alias and id(node) not in self._sizes:
            raise _problem("an alias refers to the value that contains it", mark)
        self._values += self._sizes[id(node)] if alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise _problem(f"with its aliases expanded, the file holds more than {MAX_VALUES:,} values", mark)
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
        return node

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level >= MAX_DEPTH:  # the scanner reads far ahead of the composer, in quadratic time
            raise _problem(f"values are nested more than {MAX_DEPTH} deep", self.get_mark())
        super().fetch_flow_collection_start(TokenClass)


_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _check_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem("a key must be a plain word", key.start_mark)
        if key.value in lines:
            raise _problem(f"'{key.value}' is also set on line {lines[key.value]}; keep one of them", key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _with_plain_spaces(text: str) -> str:
    """YAML forbids tabs. Indentation by tabs alone has one meaning, but tabs mixed with spaces have several."""
    indents = re.findall(r"^([ \t]+)[^\s#]", text, flags=re.MULTILINE)
    if any("\t" in indent for indent in indents) and any(" " in indent for indent in indents):
        line = next(n for n, line in enumerate(text.splitlines(), 1) if re.match(r" *\t\s*[^\s#]", line))
        raise InputError(f"line {line}: this line is indented with a tab, and others with spaces. Use spaces.")
    spaces = {"\t": "  ", "\N{NO-BREAK SPACE}": " "}  # the second comes with text pasted from a web page
    return re.sub(r"""("[^"\n]*"|'[^'\n]*')|[\t\xa0]""", lambda found: found[1] or spaces[found[0]], text)


def parse(text: str) -> Any:
    try:
        return yaml.load(_with_plain_spaces(text), _Loader)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        begun = error.context_mark and error.context
        context = f" ({error.context}, line {error.context_mark.line + 1})" if begun and error.context_mark else ""
        raise InputError(f"{where}{error.problem}{context}.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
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
