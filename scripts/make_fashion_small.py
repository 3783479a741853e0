"""Build the bundled `fashion_mnist_small`: the first 600 training and 100 test images of each class, in file order.

python scripts/make_fashion_small.py [FOLDER_OF_IDX_FILES] [--out FILE]
"""

import argparse
from pathlib import Path

import numpy as np

from fljax.data import load_dataset

BUNDLED = Path(__file__).parents[1] / "fljax" / "data" / "bundled" / "fashion_mnist_small.npz"


def first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=BUNDLED)
    arguments = parser.parse_args()
    whole = load_dataset("fashion_mnist", root=arguments.root)
    train, test = first_of_each_class(whole.y_train, 600), first_of_each_class(whole.y_test, 100)
    np.savez_compressed(
        arguments.out,
        x_train=whole.x_train[train],
        y_train=whole.y_train[train],
        x_test=whole.x_test[test],
        y_test=whole.y_test[test],
        class_names=whole.class_names,
    )


if __name__ == "__main__":
    main()
