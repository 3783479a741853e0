"""A dataset, models and a study that are small enough to train in a moment."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np
import yaml
from flax import nnx

import fljax
from fljax.engine import teams
from fljax.engine.federation import federate
from fljax.engine.local.loops import Lanes
from fljax.engine.planning.plan import Planner
from fljax.engine.stages.server import Aggregation
from fljax.engine.task import Task
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.study import load_study

SETTINGS = {
    "rounds": 3,
    "clients": {"total": 8, "per_round": 5, "batch_size": 16},
    "server": {"root_size": 24, "anchor_size": 40},
    "eval": {"every": 2},
}


def arrays(seed=0):
    """Four classes of noisy 8 × 8 patterns."""
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(0, 160, (4, 8, 8, 1))
    labels = np.arange(520) % 4
    images = np.clip(patterns[labels] + rng.normal(0, 40, (520, 8, 8, 1)), 0, 255).astype(np.uint8)
    return {"x_train": images[:440], "y_train": labels[:440], "x_test": images[440:], "y_test": labels[440:]}


@functools.cache
def dataset():
    return fljax.Dataset(**arrays(), name="tiny")


@fljax.model(version=1)
class Normed(nnx.Module):
    """A user's module with stock batch norm and dropout."""

    def __init__(self, *, num_classes, rngs):
        self.hidden = nnx.Linear(64, 12, rngs=rngs)
        self.norm = nnx.BatchNorm(12, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(12, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.norm(self.hidden(x.reshape(len(x), -1))))))


@dataclasses.dataclass
class Card:
    """Stands in for a GPU where only its memory is asked for."""

    bytes_limit: float
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": self.bytes_limit}


def study(**changes):
    """A study as a dictionary. A section in `changes` adds to the tiny one's."""
    merged = {key: SETTINGS.get(key, {}) | value for key, value in changes.items() if key in ("clients", "server")}
    return {"dataset": dataset(), **SETTINGS, **changes, **merged}


def study_file(folder, **changes):
    np.savez(folder / "tiny.npz", **arrays())
    path = folder / "study.yaml"
    path.write_text(yaml.safe_dump(study(**{"dataset": "tiny.npz", **changes}), sort_keys=False))
    return path


def federations(*cells, lanes=1, devices=1, loop="device", conv="grouped"):
    """Federations of one task, each from its changes to the tiny study, and their lanes."""
    loaded = [load_study(study(**changes)).cells[0] for changes in cells]
    shared = Lanes(tuple(jax.devices()[:devices]), lanes, loop)
    task = Task.on(shared.devices[0], loaded[0].source.dataset, loaded[0].network, loaded[0].augmentation)
    task = dataclasses.replace(task, conv=conv)
    return [federate(cell.settings, cell.source.dataset, task, shared) for cell in loaded], shared


class Run:
    """One cell in the runner's loop, with what the tests look at."""

    def __init__(self, lanes=1, devices=1, loop="device", **changes):
        [self.federation], self.lanes = federations(changes, lanes=lanes, devices=devices, loop=loop)
        settings, self.net = self.federation.settings, self.federation.task.net
        self.planner = Planner([settings], dataset(), devices, lanes)
        [self.population] = self.planner.populations
        self.trajectory = Trajectory(self.federation, settings.rounds)
        self.lockstep = Lockstep(self.lanes, [self.trajectory])
        self.history, self.sent = self.trajectory.history, []

    @property
    def state(self):
        return self.lockstep.state_of(self.trajectory)

    @property
    def divergence(self):
        return self.trajectory.divergence

    def round(self):
        self.sent.append(np.asarray(self.lockstep.advance()[0].updates[0]))
        self.lockstep.read()


def simulate(**arguments):
    """A cell after its last round."""
    run = Run(**arguments)
    while run.lockstep.running:
        run.round()
    return run


def before_aggregating(monkeypatch, call):
    """Calls a function with the numbers of a team's round, just before its servers aggregate."""
    launch = teams.launch

    def watched(task, program, round):
        if program and isinstance(program[0], Aggregation):
            call(np.asarray(round.cohort.round).tolist())
        return launch(task, program, round)

    monkeypatch.setattr(teams, "launch", watched)


def result_bits(folder):
    """A hash of every file that holds a result, by its place."""
    names = ("rounds.csv", "weights.csv", "clients.csv", "model.safetensors")
    files = [path for name in names for path in folder.glob(f"cells/*/{name}")]
    assert files
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
