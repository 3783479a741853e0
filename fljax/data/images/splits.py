"""Telling the folders of a training, test and validation split from the folders of classes."""

import re
from collections.abc import Mapping, Set

_USUAL = {"train": "training|train", "test": "testing|test", "val": "validation|valid|val"}
_WORDS = _USUAL | {"val": f"evaluation|eval|{_USUAL['val']}|dev|hold_?out|held_?out"}
_FILLER = r"(data)?sets?|data|images?|imgs?|pics|photos|files|samples|splits?|folder|dir|seg|val|[\W\d_]"
"""Words beside a split's own that say nothing of a class."""


def _reading(name: str) -> tuple[str, str] | None:
    """The split that a name mentions and what else it says, such as ("train", "bullet") for `bullet_train`."""
    for part, words in _WORDS.items():
        rest, found = re.subn(words, "", name.lower(), count=1)
        if found:
            return part, re.sub(_FILLER, "", rest)
    return None


def is_wrapper(name: str) -> bool:
    """Whether a folder's name says nothing of a class, as in `seg_train/seg_train/` and `test/images/`."""
    rest = reading[1] if (reading := _reading(name)) else re.sub(_FILLER, "", name.lower())
    return not name.isdecimal() and rest in ("", "unknown", "unlabeled", "unlabelled")


def find_splits(folders: Mapping[str, Set[str]]) -> dict[str, list[str]]:
    """Which folders are the `train`, `test` and `val` splits, given the names of the folders inside each.

    A name alone does not decide, since `train`, `bullet_train` and `test_tube` are also classes. A split has a partner
    of a like name or with the same classes, or else holds folders and stands alone or has a name that says no more.
    """
    readings = {name: reading for name in folders if (reading := _reading(name))}

    def has_word(name: str) -> bool:
        words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
        return not readings[name][1] or any(re.fullmatch(_WORDS[readings[name][0]], word) for word in words)

    def partners(a: str, b: str) -> bool:
        same_classes = has_word(a) and has_word(b) and len(folders[a] & folders[b]) > 1
        return readings[a][0] != readings[b][0] and (readings[a][1] == readings[b][1] or same_classes)

    found: dict[str, list[str]] = {}
    for name, (part, rest) in readings.items():
        alone = len(folders) == 1 and has_word(name)
        if any(partners(name, other) for other in readings) or (folders[name] and (alone or not rest)):
            found.setdefault(part, []).append(name)
    return {
        part: [name for name in names if re.fullmatch(_USUAL[part], name.lower())] or names
        for part, names in found.items()
    }
