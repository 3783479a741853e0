"""CIFAR-10 and CIFAR-100: the binary version, or the Python version that torchvision keeps; packed or extracted."""

import hashlib
import io
import pickle
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from fljax.data.downloads import Arrays, Remote, cached, download, places, reading
from fljax.errors import InputError

_PIXELS = 3 * 32 * 32
_Batch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Cifar:
    """One dataset's files. `batches` gives each batch's name, the test batch last, and the MD5 of its pickle."""

    remote: Remote
    label_bytes: int
    batches: dict[str, str]
    binary_folder: str
    python_folder: str
    python_archive: str
    python_md5: str


VERSIONS = {
    "cifar10": Cifar(
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            170_052_171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
        label_bytes=1,
        batches={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
        },
        binary_folder="cifar-10-batches-bin",
        python_folder="cifar-10-batches-py",
        python_archive="cifar-10-python.tar.gz",
        python_md5="c58f30108f718f92721af3b95e74349a",
    ),
    "cifar100": Cifar(
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
            168_513_733,
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
        label_bytes=2,
        batches={"train": "16019d7e3df5f24257cddd939b257f8d", "test": "f0ef6b0ae62326f3e7ffdfab6717acfc"},
        binary_folder="cifar-100-binary",
        python_folder="cifar-100-python",
        python_archive="cifar-100-python.tar.gz",
        python_md5="eb9058c3a382ffc7106e4002c42a8d85",
    ),
}


def read_cifar(name: str, root: Path | None) -> Arrays:
    cifar = VERSIONS[name]
    files = _find(name, cifar, root) or download(name, [cifar.remote], root)
    return cached(name, files, lambda: _decode(cifar, files))


def _find(name: str, cifar: Cifar, root: Path | None) -> list[Path]:
    """Every batch of an extracted copy, or else one archive."""
    archives = (cifar.remote.name, cifar.remote.name.removesuffix(".gz"), cifar.python_archive)
    if root and root.name in archives and root.is_file():
        return [root]
    for folders in places(name, root):
        for folder in folders:
            for inner, suffix in ((cifar.binary_folder, ".bin"), ("", ".bin"), (cifar.python_folder, ""), ("", "")):
                batches = [folder / inner / f"{batch}{suffix}" for batch in cifar.batches]
                absent = [batch for batch in batches if not batch.is_file()]
                if not absent:
                    return batches
                if inner and len(absent) < len(batches):
                    raise InputError(f"{absent[0]} is missing. Extract the archive again, or remove that folder.")
            for archive in archives:
                if (folder / archive).is_file():
                    return [folder / archive]
    return []


def _decode(cifar: Cifar, files: list[Path]) -> Arrays:
    if len(files) == 1:
        *train, test = _from_archive(cifar, files[0])
    else:
        *train, test = (_from_file(cifar, file) for file in files)
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return {"x_train": images, "y_train": labels, "x_test": test[0], "y_test": test[1]}


def _from_file(cifar: Cifar, path: Path) -> _Batch:
    with reading(path, "a CIFAR batch"):
        if path.suffix == ".bin":
            return _records(path.read_bytes(), cifar.label_bytes)
        return _unpickled(_verified(path, cifar.batches[path.name]))


def _from_archive(cifar: Cifar, path: Path) -> list[_Batch]:
    pickled = path.name == cifar.python_archive
    names = [batch if pickled else f"{batch}.bin" for batch in cifar.batches]
    contents = {}
    with reading(path, "a CIFAR archive"):
        try:
            with (
                io.BytesIO(_verified(path, cifar.python_md5)) if pickled else path.open("rb") as file,
                tarfile.open(fileobj=file) as archive,
            ):
                for member in archive:
                    if member.isfile() and (name := PurePosixPath(member.name).name) in names:
                        contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
        except tarfile.TarError:
            raise ValueError("it is cut short, or is no tar file") from None
        if absent := [name for name in names if name not in contents]:
            raise ValueError(f"it has no {absent[0]}")
        return [_unpickled(contents[n]) if pickled else _records(contents[n], cifar.label_bytes) for n in names]


def _verified(path: Path, md5: str) -> bytes:
    content = path.read_bytes()
    if hashlib.md5(content).hexdigest() != md5:
        raise InputError(
            f"{path} is not the published file, and a pickle can run code, so it is not opened. Replace the file or "
            "remove it, or use CIFAR's binary version."
        )
    return content


def _unpickled(content: bytes) -> _Batch:
    batch = pickle.loads(content, encoding="latin1")
    return _images(batch["data"]), np.array(batch["labels" if "labels" in batch else "fine_labels"], np.uint8)


def _records(content: bytes, label_bytes: int) -> _Batch:
    """Each record is its labels, the fine one last, and then its pixels."""
    if not content or len(content) % (label_bytes + _PIXELS):
        raise ValueError(f"{len(content):,} bytes are not a whole number of {label_bytes + _PIXELS:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _PIXELS)
    return _images(records[:, label_bytes:]), records[:, label_bytes - 1]


def _images(planes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
