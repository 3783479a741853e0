"""fljax: federated learning under poisoning and backdoor attacks, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `fljax --help` does not wait for JAX.
_MODULES = ("aggregators", "attacks", "check", "data", "metrics", "models", "options", "report", "tree")
_NAMES = {
    "fljax.aggregators": ("Aggregate", "Evidence", "Mixed", "aggregator", "pre_aggregator"),
    "fljax.aggregators.flower": ("from_flower",),
    "fljax.attacks": ("Attacked", "attack", "data_attack"),
    "fljax.clients.algorithms": ("client_algorithm",),
    "fljax.clients.samplers": ("sampler",),
    "fljax.clients.schedules": ("schedule",),
    "fljax.clients.transforms": ("client_transform",),
    "fljax.data": ("Dataset", "dataset"),
    "fljax.data.partitions": ("partition",),
    "fljax.engine.federation": ("Federation",),
    "fljax.engine.local.program": ("client_optimizer",),
    "fljax.engine.optimizers": ("server_optimizer",),
    "fljax.errors": ("InputError",),
    "fljax.example_metrics": ("metric",),
    "fljax.models": ("model",),
    "fljax.recording": ("record",),
    "fljax.results.results": ("Results", "load"),
    "fljax.runner.runner": ("run",),
    "fljax.runner.single": ("federation",),
    "fljax.shipped.placing": ("place",),
    "fljax.shipped.summaries": ("Shipped", "load_shipped"),
    "fljax.tree": ("Update", "Updates"),
}

__all__ = [*_MODULES, *(name for names in _NAMES.values() for name in names)]

if TYPE_CHECKING:
    from fljax import aggregators as aggregators
    from fljax import attacks as attacks
    from fljax import check as check
    from fljax import data as data
    from fljax import metrics as metrics
    from fljax import models as models
    from fljax import options as options
    from fljax import report as report
    from fljax import tree as tree
    from fljax.aggregators import Aggregate as Aggregate
    from fljax.aggregators import Evidence as Evidence
    from fljax.aggregators import Mixed as Mixed
    from fljax.aggregators import aggregator as aggregator
    from fljax.aggregators import pre_aggregator as pre_aggregator
    from fljax.aggregators.flower import from_flower as from_flower
    from fljax.attacks import Attacked as Attacked
    from fljax.attacks import attack as attack
    from fljax.attacks import data_attack as data_attack
    from fljax.clients.algorithms import client_algorithm as client_algorithm
    from fljax.clients.samplers import sampler as sampler
    from fljax.clients.schedules import schedule as schedule
    from fljax.clients.transforms import client_transform as client_transform
    from fljax.data import Dataset as Dataset
    from fljax.data import dataset as dataset
    from fljax.data.partitions import partition as partition
    from fljax.engine.federation import Federation as Federation
    from fljax.engine.local.program import client_optimizer as client_optimizer
    from fljax.engine.optimizers import server_optimizer as server_optimizer
    from fljax.errors import InputError as InputError
    from fljax.example_metrics import metric as metric
    from fljax.models import model as model
    from fljax.recording import record as record
    from fljax.results.results import Results as Results
    from fljax.results.results import load as load
    from fljax.runner.runner import run as run
    from fljax.runner.single import federation as federation
    from fljax.shipped.placing import place as place
    from fljax.shipped.summaries import Shipped as Shipped
    from fljax.shipped.summaries import load_shipped as load_shipped
    from fljax.tree import Update as Update
    from fljax.tree import Updates as Updates


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"fljax.{name}")
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'fljax' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
