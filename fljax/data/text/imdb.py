"""The Large Movie Review Dataset, packed or extracted."""

import re
import tarfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data import downloads
from fljax.data.base import Dataset, DatasetInfo
from fljax.data.examples import Examples
from fljax.data.reading import Reading
from fljax.data.text.corpus import CLASSIFIED_LENGTH, RARE, TEXT, TEXT_KEYS, VOCAB_SIZE, find_vocabulary, text_dataset
from fljax.data.text.tokens import Tokens
from fljax.errors import InputError

REMOTE = downloads.Remote(
    "http://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz",
    84_125_825,
    "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe",
)
PUBLISHED = 25_000
"""Reviews in each split."""

_REVIEW = re.compile(r"(?:^|/)((train|test)/(neg|pos)/[^/.][^/]*\.txt)$")


def imdb_info(reading: Reading) -> DatasetInfo:
    """Without the files. Numbers stand in for a vocabulary yet to be learned, and no phrase is refused until it is."""
    reading.allow("imdb", "label", *TEXT_KEYS)
    stand_in = find_vocabulary([" ".join(map(str, range(min(reading.vocab_size or VOCAB_SIZE, 10**6))))], reading)
    unknown = stand_in.unknown if isinstance(reading.tokenizer, Path) else None
    form = Tokens(replace(stand_in, unknown=unknown, rare=tuple(range(RARE))), reading.max_length or CLASSIFIED_LENGTH)
    return DatasetInfo((form.length,), 2, PUBLISHED, PUBLISHED, form=form)


def read_imdb(root: Path | None, reading: Reading) -> Dataset:
    reading.allow("imdb", "label", *TEXT_KEYS)
    source = next(_local(root), None) or downloads.download("imdb", [REMOTE], root)[0]
    with downloads.reading(source, "IMDb's reviews"):
        found = sorted((*match.groups(), text) for match, text in _reviews(source))
    reviews = pd.DataFrame(found, columns=["file", "split", "label", TEXT]).set_index("file")
    train, test = (reviews[reviews["split"] == part] for part in ("train", "test"))
    if train.empty or test.empty:
        raise InputError(f"{source} must hold reviews in train/neg, train/pos, test/neg and test/pos.")
    if (len(train), len(test)) != (PUBLISHED, PUBLISHED):
        warnings.warn(
            f"The files of imdb hold {len(train):,} training and {len(test):,} test reviews, not the published "
            f"{PUBLISHED:,} of each. Results on them are not results on imdb.",
            stacklevel=2,
        )
    train, test = (Examples(part[[TEXT]], np.array(part["label"], str)) for part in (train, test))
    return text_dataset({"train": train, "test": test}, "imdb", reading)


def _local(root: Path | None) -> Iterator[Path]:
    yield from downloads.find_files("imdb", root, REMOTE.name)
    for folders in downloads.places("imdb", root):
        tops = [top for folder in folders for top in (folder / "aclImdb", folder)]
        yield from (top for top in tops if (top / "train" / "pos").is_dir())


def _reviews(source: Path) -> Iterator[tuple[re.Match[str], str]]:
    """The reviews mark their line breaks as in HTML, which would make `br` one of the commonest words."""
    for match, content in _files(source):
        yield match, content.decode().replace("<br />", "\n").strip()


def _files(source: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    if source.is_dir():
        paths = source.glob("*/*/*.txt")
        yield from ((match, path.read_bytes()) for path in paths if (match := _REVIEW.search(path.as_posix())))
        return
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                if (match := _REVIEW.search(member.name)) and (file := archive.extractfile(member)):
                    yield match, file.read()
    except tarfile.TarError:
        raise ValueError("it is cut short, or is no archive") from None
