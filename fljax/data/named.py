"""The built-in datasets. Each is one function."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from fljax.data.base import Dataset, DatasetInfo, dataset
from fljax.data.downloads import Arrays
from fljax.data.images.cifar import read_cifar
from fljax.data.images.gtsrb import read_gtsrb
from fljax.data.images.idx import read_idx
from fljax.data.images.svhn import read_svhn
from fljax.data.npz import read_npz
from fljax.data.reading import Reading
from fljax.data.samples import FOLDER, read_breast_cancer, read_glosses, read_landsat
from fljax.data.text.imdb import imdb_info, read_imdb
from fljax.errors import InputError

_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_OBJECTS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _published(name: str, arrays: Arrays, info: DatasetInfo | None, class_names: Sequence[str] = ()) -> Dataset:
    """The arrays under the published class numbers, with a note if they are not as many as were published."""
    assert info is not None
    counts = len(arrays["y_train"]), len(arrays.get("y_test", ()))
    if counts != (info.num_train, info.num_test):
        warnings.warn(
            f"The files of {name} hold {counts[0]:,} training and {counts[1]:,} test images, not the published "
            f"{info.num_train:,} and {info.num_test:,}. Results on them are not results on {name}.",
            stacklevel=2,
        )
    names = class_names or [str(number) for number in range(info.num_classes)]
    try:
        return Dataset(**arrays, class_names=names, published=True)  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"in the files of {name}, {error}") from None


@dataset(info=DatasetInfo((28, 28, 1), 10, 6_000, 1_000, "shift"))
def fashion_mnist_small() -> Dataset:
    """A tenth of Fashion-MNIST that comes with fljax."""
    return read_npz(FOLDER / "fashion_mnist_small.npz")


@dataset(info=DatasetInfo((28, 28, 1), 10, 60_000, 10_000, "shift"))
def mnist(*, root: Path | None = None) -> Dataset:
    """Handwritten digits (LeCun, Cortes and Burges)."""
    return _published("mnist", read_idx("mnist", root), mnist.info)


@dataset(info=DatasetInfo((28, 28, 1), 10, 60_000, 10_000, "shift"), aliases=["fmnist"])
def fashion_mnist(*, root: Path | None = None) -> Dataset:
    """Clothes from Zalando's catalogue (Xiao, Rasul and Vollgraf)."""
    return _published("fashion_mnist", read_idx("fashion_mnist", root), fashion_mnist.info, _CLOTHES)


@dataset(info=DatasetInfo((32, 32, 3), 10, 50_000, 10_000, "crop_flip"))
def cifar10(*, root: Path | None = None) -> Dataset:
    """Small photographs of 10 kinds of animal and vehicle (Krizhevsky)."""
    return _published("cifar10", read_cifar("cifar10", root), cifar10.info, _OBJECTS)


@dataset(info=DatasetInfo((32, 32, 3), 100, 50_000, 10_000, "crop_flip"))
def cifar100(*, root: Path | None = None) -> Dataset:
    """Small photographs under 100 fine labels (Krizhevsky)."""
    return _published("cifar100", read_cifar("cifar100", root), cifar100.info)


@dataset(info=DatasetInfo((32, 32, 3), 10, 73_257, 26_032, "crop"))
def svhn(*, root: Path | None = None) -> Dataset:
    """Digits of house numbers, without the extra set (Netzer et al.)."""
    return _published("svhn", read_svhn(root), svhn.info)


@dataset(info=DatasetInfo((32, 32, 3), 43, 39_209, 12_630, "crop"))
def gtsrb(*, root: Path | None = None) -> Dataset:
    """German traffic signs (Stallkamp et al.)."""
    return _published("gtsrb", read_gtsrb(root), gtsrb.info)


@dataset
def breast_cancer() -> Dataset:
    """Measurements of 569 breast masses (Wolberg, Street and Mangasarian), from scikit-learn's copy."""
    return read_breast_cancer()


@dataset
def landsat() -> Dataset:
    """Spectra of 6,435 patches of ground, of 6 kinds (Srinivasan); it comes with fljax."""
    return read_landsat()


@dataset
def glosses(*, reading: Reading) -> Dataset:
    """6,000 of WordNet's definitions, of 8 kinds of noun (Princeton University); it comes with fljax."""
    return read_glosses(reading)


@dataset(describe=imdb_info)
def imdb(*, reading: Reading, root: Path | None = None) -> Dataset:
    """Film reviews, labelled by their sentiment (Maas et al.)."""
    return read_imdb(root, reading)
