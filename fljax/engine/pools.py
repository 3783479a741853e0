"""The lanes' state on the devices, in two forms that take the same calls: `load` a client, `train`, and `unload` it."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from fljax.engine import step
from fljax.engine.task import SPLIT, Task


class Stepwise:
    """Any number of lanes on each device, which take one step in a call."""

    def __init__(self, task: Task, width: int, start: step.Start) -> None:
        self.task = task
        self.per_device = width // task.mesh.size
        self.lanes = step.make_lanes(task.mesh, task.net, width, *start)

    def load(self, lane: int, start: step.Start) -> None:
        self.lanes = step.load(self.task.mesh, self.task.net, self.lanes, np.int32(lane), *start)

    def train(self, batches: step.Batch, first: int, count: int) -> None:
        self.lanes = step.train(self.task.mesh, self.task.net, self.task.pixels, self.lanes, batches)

    def unload(self, lane: int) -> jax.Array:
        device, slot = divmod(lane, self.per_device)
        taken = step.unload(self.task.mesh, self.lanes.buffers, self.lanes.params, np.int32(slot))
        return taken.addressable_data(device)


class Looping:
    """One lane on each device, which takes several steps in a call. Loading and unloading only pass arrays along."""

    def __init__(self, task: Task, width: int, start: step.Start) -> None:
        self.task = task
        self.split = NamedSharding(task.mesh, SPLIT)
        self.starts = [self._on(lane, start) for lane in range(width)]
        self.fresh, self.busy = np.zeros((2, width), bool)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape or 1, np.float32), task.net.params.shapes)
        self.velocity = jax.device_put(jax.tree.map(lambda leaf: np.concatenate([leaf] * width), zeros), self.split)

    def _on(self, device: int, start: step.Start) -> step.Start:
        """That device's copy. `addressable_data` would give the first device's."""
        model, extras = jax.tree.map(lambda x: x.addressable_shards[device].data, (start.model, start.extras))
        return step.Start(model, start.rates, extras)

    def _joined(self, *parts: Any) -> Any:
        """The devices' vectors as one, end to end, without a copy."""
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        return jax.make_array_from_single_device_arrays((len(parts) * len(parts[0]),), self.split, list(parts))

    def load(self, lane: int, start: step.Start) -> None:
        self.starts[lane] = self._on(lane, start)
        self.fresh[lane] = self.busy[lane] = True

    def train(self, batches: step.Batch, first: int, count: int) -> None:
        task, starts = self.task, jax.tree.map(self._joined, *self.starts)
        spans = np.stack([np.full(len(self.busy), first), first + count * self.busy, self.fresh], 1, dtype=np.int32)
        models, self.velocity = step.train_span(task.mesh, task.net, task.pixels, self.velocity, starts, batches, spans)
        self.starts = [start._replace(model=models.addressable_data(lane)) for lane, start in enumerate(self.starts)]
        self.fresh[:] = False

    def unload(self, lane: int) -> jax.Array:
        self.busy[lane] = False
        return self.starts[lane].model
