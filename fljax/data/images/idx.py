"""IDX files. MNIST and Fashion-MNIST share file names, so theirs are known by the hash of their unpacked bytes."""

import gzip
import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fljax.data.downloads import Arrays, Remote, download, find_files, reading
from fljax.data.labels import listing
from fljax.delimited import MAX_UNPACKED
from fljax.errors import InputError

_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist"
_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_LONGEST = 2**26

STEMS = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
REMOTES = {
    "mnist": [
        Remote(
            f"{_MNIST}/train-images-idx3-ubyte.gz",
            9_912_422,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        Remote(
            f"{_MNIST}/train-labels-idx1-ubyte.gz",
            28_881,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        Remote(
            f"{_MNIST}/t10k-images-idx3-ubyte.gz",
            1_648_877,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        Remote(
            f"{_MNIST}/t10k-labels-idx1-ubyte.gz",
            4_542,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ],
    "fashion_mnist": [
        Remote(
            f"{_FASHION}/train-images-idx3-ubyte.gz",
            26_421_880,
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        Remote(
            f"{_FASHION}/train-labels-idx1-ubyte.gz",
            29_515,
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
        Remote(
            f"{_FASHION}/t10k-images-idx3-ubyte.gz",
            4_422_102,
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        Remote(
            f"{_FASHION}/t10k-labels-idx1-ubyte.gz",
            5_148,
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ],
}
"""Each dataset's published files, in the order of `STEMS`."""
CONTENTS = {
    "mnist": {
        "x_train": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "y_train": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "x_test": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "y_test": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
    "fashion_mnist": {
        "x_train": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "y_train": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "x_test": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "y_test": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
}
"""The SHA-256 of their decompressed bytes. Debian, for one, compresses them differently."""


def read_idx(name: str, root: Path | None) -> Arrays:
    """The whole dataset. Decoding it is as quick as reading a cache, so none is kept."""
    contents: dict[str, bytes] = {}
    missing: dict[str, Remote] = {}
    remark = ""
    for (key, stem), remote in zip(STEMS.items(), REMOTES[name], strict=True):
        for path in find_files(name, root, stem, f"{stem}.gz", stem.replace("-idx", ".idx")):
            content = _decompressed(path)
            owner = _owner(path, key, content, name)
            if owner == name:
                contents[key] = content
                break
            remark = f" The files of the same names in {path.parent} are {owner}, not {name}."
        else:
            missing[key] = remote
    downloaded = download(name, list(missing.values()), root, remark)
    contents |= dict(zip(missing, map(_decompressed, downloaded), strict=True))
    return {key: _parse(content) for key, content in contents.items()}


def read_idx_files(parts: Mapping[str, list[Path]]) -> Arrays:
    """`x_PART` and `y_PART` of a user's own files."""
    arrays = {}
    for part, files in parts.items():
        with reading(files[0].parent, "IDX files of bytes"):
            found = sorted((_parse(_decompressed(file, MAX_UNPACKED)) for file in files), key=np.ndim)
        if [array.ndim > 1 for array in found] != [False, True]:
            raise InputError(
                f"its {part} part has {listing(file.name for file in files)}, but needs one file of images and one of "
                "labels. Keep each dataset in a folder of its own."
            )
        arrays[f"y_{part}"], arrays[f"x_{part}"] = found
    return arrays


def _decompressed(path: Path, longest: int = _LONGEST) -> bytes:
    with reading(path, "an IDX file"), path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        return b"".join(itertools.islice(iter(lambda: stream.read(_LONGEST), b""), longest // _LONGEST))


def _owner(path: Path, key: str, content: bytes, wanted: str) -> str:
    digest = hashlib.sha256(content).hexdigest()
    for name, digests in CONTENTS.items():
        if digests[key] == digest:
            return name
    raise InputError(
        f"{path} is not the published file of {wanted}: it is damaged, edited or of another dataset. Replace the file "
        "or remove it. IDX files of your own load from their folder."
    )


def _parse(content: bytes) -> np.ndarray:
    if content[:3] != b"\0\0\x08" or len(content) < 4:
        raise ValueError("one does not begin as such a file does")
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
