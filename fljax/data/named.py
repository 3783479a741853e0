"""The built-in datasets. Each is one function."""

from pathlib import Path

from fljax.data.base import Dataset, DatasetInfo, dataset
from fljax.data.npz import read_npz


@dataset(info=DatasetInfo((28, 28, 1), 10, 6_000, 1_000, "shift"))
def fashion_mnist_small() -> Dataset:
    """A tenth of Fashion-MNIST that comes with fljax (Xiao, Rasul and Vollgraf, 2017)."""
    return read_npz(Path(__file__).parent / "bundled" / "fashion_mnist_small.npz")
