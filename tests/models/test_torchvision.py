"""The built-in networks against PyTorch's, with the same weights. Run with `make test-torch ARGS='-m torch'`."""

import itertools

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.models.support import DEEP, network

pytestmark = [pytest.mark.torch, pytest.mark.slow]
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn = torch.nn

DEFINITION_ORDER = (
    *("features", "convs", "head", "hidden", "logits"),
    *("branch", "shortcut", "side", "main", "before", "bottleneck", "conv", "norm", "squeeze", "excite"),
    *("layers", "dense", "kernel", "scale", "bias", "mean", "var"),
)


def reference(name, channels):
    if name == "simple_cnn":
        pairs = itertools.pairwise((channels, 32, 64))
        stages = [nn.Sequential(nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for pair in pairs]
        head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)]
        return nn.Sequential(*stages, *head)
    module = torchvision.models.get_model({"shufflenet_v2": "shufflenet_v2_x1_0"}.get(name, name), num_classes=10)
    if name == "resnet18":
        module.conv1, module.maxpool = nn.Conv2d(channels, 64, 3, padding=1, bias=False), nn.Identity()
    first = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    first.weight = nn.Parameter(first.weight[:, :channels].clone())
    return module


def in_order(tree):
    """A tree's (path, leaf) pairs in the order in which PyTorch lists them."""
    return sorted(
        flatten_dict(tree).items(),
        key=lambda item: [int(part) if part.isdigit() else DEFINITION_ORDER.index(part) for part in item[0]],
    )


def copied(tensors, like):
    """PyTorch's tensors as a tree like ours."""
    flat = {}
    for (path, leaf), tensor in zip(in_order(like), tensors, strict=True):
        array = tensor.detach().numpy().copy()
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        flat[path] = array[0, 0] if array.ndim > leaf.ndim else array
        assert flat[path].shape == leaf.shape, path
    return unflatten_dict(flat)


def statistics(module):
    return [tensor for tensor in module.buffers() if tensor.is_floating_point()]


def make_lively(module, shape):
    """Give weights and statistics under which a signal reaches the logits, as in a trained network."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    momenta = [layer.momentum for layer in norms]
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        if getattr(layer, "bias", None) is not None:
            nn.init.normal_(layer.bias, 0.2, 0.3)
    for layer in norms:
        nn.init.uniform_(layer.weight, 0.4, 0.8)
        layer.momentum = 1.0
    module.train()(torch.randn(32, *shape))
    for layer, momentum in zip(norms, momenta, strict=True):
        layer.momentum = momentum
        layer.running_var *= torch.empty_like(layer.running_var).uniform_(0.8, 1.25)


def compare(label, ours, theirs):
    theirs = theirs.detach().numpy()
    spread, difference = theirs.std(0).mean(), np.abs(ours - theirs).max()
    print(f"\n{label}: largest difference {difference:.1e}; logits vary by {spread:.2f} between images", end="")
    assert spread > 0.03
    assert difference < 1e-4


@pytest.mark.parametrize(("side", "channels"), [(32, 3), (28, 1)])
@pytest.mark.parametrize("name", ["simple_cnn", *DEEP])
@torch.no_grad()
def test_outputs_match(name, side, channels):
    torch.manual_seed(0)
    module, ours = reference(name, channels), network(name, (side, side, channels))
    pad = (32 - side) // 2 if name == "densenet121" else 0
    make_lively(module, (channels, side + 2 * pad, side + 2 * pad))
    params, buffers = copied(module.parameters(), ours.shapes[0]), copied(statistics(module), ours.shapes[1])
    images = torch.randn(16, channels, side, side)
    padded, channels_last = nn.functional.pad(images, [pad] * 4), images.permute(0, 2, 3, 1).numpy()
    apply = jax.jit(ours.apply, static_argnames="train")

    compare(f"{name} {side} inference", apply(params, buffers, channels_last, train=False)[0], module.eval()(padded))
    if channels == 1:
        return

    # Our side has two filler examples, which must change nothing.
    filled, mask = np.concatenate([channels_last, 5 + channels_last[:2]]), np.arange(18) < 16
    logits, new = apply(params, buffers, filled, train=True, mask=mask, key=jax.random.key(0))
    expected = module.train()(padded)
    if not any(isinstance(layer, nn.Dropout) for layer in module.modules()):
        compare(f"{name} {side} training", logits[:16], expected)
    # Stochastic depth changes what EfficientNet's later layers see; it starts after the first eight.
    compared = slice(16 if name == "efficientnet_b0" else None)
    wanted = in_order(copied(statistics(module), buffers))
    for (path, got), (_, want) in zip(in_order(new)[compared], wanted[compared], strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=str(path))
