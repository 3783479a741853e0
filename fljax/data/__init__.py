"""Datasets, their partition among clients, and augmentation."""

from fljax.data import named as named
from fljax.data.base import DATASETS, Dataset, DatasetInfo, dataset, resized
from fljax.data.images.augmentation import Augmentation, augment
from fljax.data.loading import describe_dataset, load_dataset
from fljax.data.partitions import PARTITIONS

__all__ = [
    "DATASETS",
    "PARTITIONS",
    "Augmentation",
    "Dataset",
    "DatasetInfo",
    "augment",
    "dataset",
    "describe_dataset",
    "load_dataset",
    "resized",
]
