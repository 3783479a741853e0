"""GTSRB's PPM images, in zip archives or extracted, stretched to 32 × 32."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data.downloads import Arrays, Remote, cached, download, places, reading
from fljax.data.images.files import decode_all
from fljax.errors import InputError

_SITE = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
REMOTES = [
    Remote(
        f"{_SITE}/GTSRB_Final_Training_Images.zip",
        276_294_756,
        "d32ac4b5fa9a1cbd1994768413902e8193599d9434cf0a8eb9cfd00a6d3a290c",
    ),
    Remote(
        f"{_SITE}/GTSRB_Final_Test_Images.zip",
        88_978_620,
        "48ba6fab7e877eb64eaf8de99035b0aaecfbc279bee23e35deca4ac1d0a837fa",
    ),
    Remote(
        f"{_SITE}/GTSRB_Final_Test_GT.zip",
        99_620,
        "f94e5a7614d75845c74c04ddb26b8796b9e483f43541dd95dd5b726504e16d6d",
    ),
]

_Entry = Path | zipfile.Path
_TRAIN = ("Final_Training/Images", "Training")  # the second is the earlier, smaller set that torchvision uses
_TEST = ("Final_Test/Images",)
_COLUMNS = {"Filename": str, "ClassId": int}
_TRUTH = ("GT-final_test.csv", "Final_Test/GT-final_test.csv", "Final_Test/Images/GT-final_test.csv")


def read_gtsrb(root: Path | None) -> Arrays:
    with contextlib.ExitStack() as stack:
        for sources in _candidates(root):
            tops = [source if source.is_dir() else _opened(source, stack) for source in sources]
            if train := _locate(tops, _TRAIN):
                return _read(train, _locate(tops, _TEST), _locate(tops, _TRUTH))
    raise InputError("the archives of gtsrb hold no training images.")


def _candidates(root: Path | None) -> Iterator[list[Path]]:
    """Groups of folders and archives that may make up the dataset. The last is downloaded only if it is reached."""
    if root and root.is_file():
        yield [root, *(path for remote in REMOTES[1:] if (path := root.with_name(remote.name)).is_file())]
    for folders in places("gtsrb", root):
        archives = [path for folder in folders for path in sorted(folder.glob("*.zip"))]
        # The test labels unpack beside the folder GTSRB, which may be the one that the user named.
        beside = [folder.parent for folder in folders if folder.name == "GTSRB" and (folder / "Final_Test").is_dir()]
        yield [*folders, *(path for path in archives if path.name.lower().startswith("gtsrb")), *beside]
    yield download("gtsrb", REMOTES, root)


def _opened(path: Path, stack: contextlib.ExitStack) -> zipfile.Path:
    with reading(path, "a zip archive"):
        return zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))


def _locate(tops: list[_Entry], names: tuple[str, ...]) -> _Entry | None:
    for name in names:
        for top in tops:
            for path in (f"GTSRB/{name}", name):
                # A bare `Training` folder could be any dataset's.
                if (path != "Training" or top.name.lower() == "gtsrb") and (top / path).exists():
                    return top / path
    return None


def _read(train: _Entry, test: _Entry | None, truth: _Entry | None) -> Arrays:
    if bool(test) != bool(truth):
        absent = REMOTES[2] if test else REMOTES[1]
        raise InputError(
            f"gtsrb's test set is incomplete: {test or truth} needs {absent.url}. Put that file in the folder that "
            "dataset.root or FLJAX_DATA_DIR names."
        )
    parts = {"train": _training_files(train)}
    if test and truth:
        parts["test"] = _test_files(test, truth)
    else:
        warnings.warn(
            f"gtsrb has no test files ({REMOTES[1].name} and {REMOTES[2].name}). Its training images are runs of "
            "frames of one sign, so accuracy on a part of them is higher than on the published test set.",
            stacklevel=2,
        )
    entries = [*(entry for files in parts.values() for entry, _ in files), *([truth] if truth else [])]
    on_disk = dict.fromkeys(entry if isinstance(entry, Path) else str(entry.root.filename) for entry in entries)
    return cached("gtsrb", map(Path, on_disk), lambda: _decode(parts))


def _training_files(train: _Entry) -> list[tuple[_Entry, int]]:
    files = [
        (file, int(folder.name))
        for folder in train.iterdir()
        if folder.name.isdecimal() and folder.is_dir()
        for file in folder.iterdir()
        if file.name.lower().endswith(".ppm") and not file.name.startswith(".")
    ]
    if not files:
        raise InputError(f"{train} has no numbered folders of .ppm images. Extract the archive again, or remove it.")
    return sorted(files, key=lambda item: (item[1], item[0].name))


def _test_files(test: _Entry, truth: _Entry) -> list[tuple[_Entry, int]]:
    with reading(truth, "GTSRB's test labels"):
        rows = pd.read_csv(
            io.BytesIO(truth.read_bytes()), sep=";", usecols=[*_COLUMNS], dtype=_COLUMNS, na_filter=False
        )
        if rows.empty:
            raise ValueError("it has no rows")
    return [(test / Path(name).name, label) for name, label in zip(rows["Filename"], rows["ClassId"], strict=True)]


def _decode(parts: dict[str, list[tuple[_Entry, int]]]) -> Arrays:
    files = [(file, str(file)) for labelled in parts.values() for file, _ in labelled]
    images = np.split(decode_all(files, 32)[0], [len(parts["train"])])
    labels = {f"y_{part}": np.array([label for _, label in labelled]) for part, labelled in parts.items()}
    return {f"x_{part}": array for part, array in zip(parts, images, strict=False)} | labels
