"""SVHN's cropped digits, in MATLAB files."""

from pathlib import Path

import numpy as np

from fljax.data.downloads import Arrays, Remote, cached, download, find_files, reading

REMOTES = {
    "train": Remote(
        "http://ufldl.stanford.edu/housenumbers/train_32x32.mat",
        182_040_794,
        "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    ),
    "test": Remote(
        "http://ufldl.stanford.edu/housenumbers/test_32x32.mat",
        64_275_384,
        "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
    ),
}


def read_svhn(root: Path | None) -> Arrays:
    local = {
        part: path for part, remote in REMOTES.items() if (path := next(find_files("svhn", root, remote.name), None))
    }
    missing = [part for part in REMOTES if part not in local]
    files = local | dict(zip(missing, download("svhn", [REMOTES[part] for part in missing], root), strict=True))
    return cached("svhn", files.values(), lambda: _decode("train", files["train"]) | _decode("test", files["test"]))


def _decode(part: str, path: Path) -> Arrays:
    from scipy.io import matlab  # slow to import, and needed nowhere else

    with reading(path, "an SVHN file"):
        try:
            content = matlab.loadmat(str(path))
        except (matlab.MatReadError, IndexError, TypeError):
            raise ValueError("it is cut short, or is no MATLAB file") from None
        images, labels = np.asarray(content.get("X")), np.ravel(content.get("y", []))
        if images.shape != (32, 32, 3, len(labels)) or not np.isin(labels, range(1, 11)).all():
            raise ValueError("it must hold X, of shape (32, 32, 3, N), and y, with N labels from 1 to 10")
    # The label 10 is the digit 0.
    return {f"x_{part}": np.ascontiguousarray(images.transpose(3, 0, 1, 2)), f"y_{part}": labels.astype(np.uint8) % 10}
