"""Recognising PyTorch's objects. Whoever has made one has imported PyTorch, so nobody else waits for that."""

import sys
from typing import Any


def is_module(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def from_tensor(value: Any) -> Any:
    """A tensor as a NumPy array, with float32 for any type of floats. Anything else stays as it is."""
    return (value.float() if value.is_floating_point() else value).numpy(force=True) if is_tensor(value) else value
