"""Small files in the datasets' native formats, and the notes that a call gives."""

import io
import tarfile
import warnings
import zipfile

import numpy as np
from PIL import Image


def noted(fn, *args, **kwargs):
    """A call's result, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fn(*args, **kwargs)
    return result, "\n".join(str(warning.message) for warning in caught)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tarred(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, content in reversed(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in reversed(files.items()):
            archive.writestr(name, content)
    return file.getvalue()


def cifar_records(images, *labels):
    """Each image as its labels, then its red, green and blue rows."""
    return b"".join(
        bytes([int(column[n]) for column in labels]) + b"".join(image[:, :, c].tobytes() for c in range(3))
        for n, image in enumerate(images)
    )


CIFAR_IMAGES, CIFAR_LABELS = noise(12, 32, 32, 3), np.arange(12) % 10
CIFAR10_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
CIFAR10 = {
    f"cifar-10-batches-bin/{batch}.bin": cifar_records(CIFAR_IMAGES[2 * n : 2 * n + 2], CIFAR_LABELS[2 * n : 2 * n + 2])
    for n, batch in enumerate(CIFAR10_BATCHES)
}
