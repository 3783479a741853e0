"""New initial weights for each seed, for a module that was built before fljax could seed PyTorch."""

import copy
import warnings
from collections.abc import Callable

import torch
from scipy.stats import ks_2samp

_ALIKE = 1e-9
"""The least p-value at which two tensors count as draws from one distribution."""


def _reset(module: torch.nn.Module) -> torch.nn.Module:
    fresh = copy.deepcopy(module)
    for layer in fresh.modules():
        if hasattr(layer, "reset_parameters") and not any(map(torch.nn.parameter.is_lazy, layer.parameters(False))):
            layer.reset_parameters()
    return fresh


def _trainable(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters()
    return {name: x.detach() for name, x in named if x.requires_grad and not torch.nn.parameter.is_lazy(x)}


def redrawn(module: torch.nn.Module) -> Callable[[], torch.nn.Module]:
    """A function that makes the module again, with weights from PyTorch's random generator.

    Weights that look like their layer's defaults are drawn as the layer draws them. Others follow a scheme that only
    the constructor knows, such as torchvision's, and shuffling their entries gives another draw of it.
    """
    kept = copy.deepcopy(module).cpu()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        one, other = _trainable(_reset(kept)), _trainable(_reset(kept))
    defaults = []
    for name, weight in _trainable(kept).items():
        samples = (x.ravel()[:10_000].float().numpy() for x in (weight, one[name]))
        drawn = (weight.min() < weight.max() or weight.numel() == 1) and not one[name].equal(other[name])
        if drawn and (weight.numel() == 1 or ks_2samp(*samples, method="asymp").pvalue >= _ALIKE):
            defaults.append(name)
            weight.zero_()  # so that a cell's name does not depend on values that are never used
    for layer in kept.modules():
        if hasattr(layer, "reset_running_stats") and any(x.requires_grad for x in layer.parameters(False)):
            layer.reset_running_stats()
    if any(weight.min() < weight.max() for weight in _trainable(kept).values()):
        warnings.warn(
            f"The weights of this {type(module).__name__} are not PyTorch's defaults, so each seed shuffles them. "
            "Trained weights belong in start_from=module.state_dict(). For results that a new process can repeat, "
            "pass a function that builds the module.",
            stacklevel=2,
        )

    def factory() -> torch.nn.Module:
        made, fresh = copy.deepcopy(kept), _trainable(_reset(kept))
        for name, weight in _trainable(made).items():
            weight.copy_(
                fresh[name] if name in defaults else weight.ravel()[torch.randperm(weight.numel())].view_as(weight)
            )
        return made

    return factory
