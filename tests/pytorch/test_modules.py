"""PyTorch modules as models, against PyTorch itself."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fljax
from fljax.models import as_model, build_network
from fljax.models.adapters import Weights
from tests import tiny

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn, F = torch.nn, torch.nn.functional


class Cnn(nn.Module):
    def __init__(self, num_classes=4, dropout=0.0):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(True), nn.MaxPool2d(2))
        self.drop, self.out = nn.Dropout(dropout), nn.Linear(6 * 4 * 4, num_classes)

    def forward(self, x):
        return F.log_softmax(self.out(self.drop(self.features(x).view(x.size(0), -1))), dim=1)


class Around(nn.Module):
    """A convolution, one step under test, and a dense layer."""

    def __init__(self, step):
        super().__init__()
        self.conv, self.step, self.out = nn.Conv2d(1, 6, 2), step, nn.LazyLinear(4)

    def forward(self, x):
        return self.out(self.step(self.conv(x)).flatten(1))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def network_of(make, shape=(8, 8, 1), classes=4, **problem):
    return build_network(as_model(lambda: make()), {}, input_shape=shape, num_classes=classes, **problem)


def twins(make, shape=(8, 8, 1), classes=4, **problem):
    """The network with its weights, and the module with the same ones."""
    network, module = network_of(make, shape, classes, **problem), make()
    weights = Weights(*network.init(1), network.frozen().get("head", {}))
    module.load_state_dict(network.pytorch.state_dict(weights))
    return network, weights, module


def assert_same_step(network, weights, module, inputs, filler=1):
    """Logits, gradients and new statistics, with filler examples on fljax's side alone."""
    labels = np.arange(len(inputs)) % 4
    batch = torch.tensor(np.moveaxis(inputs, -1, 1).copy() if inputs.ndim == 4 else inputs)
    padded, mask = np.concatenate([inputs, inputs[:filler]]), np.arange(len(inputs) + filler) < len(inputs)
    apply = jax.jit(network.apply, static_argnames="train")
    shared = {"mask": mask, "key": jax.random.key(0), "frozen": {"head": weights.frozen}}

    def loss(params):
        logits, buffers = apply(params, weights.buffers, padded, train=True, **shared)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[: len(inputs)], labels)
        return losses.mean(), (logits[: len(inputs)], buffers)

    gradients, (logits, buffers) = jax.jit(jax.grad(loss, has_aux=True))(weights.params)
    F.cross_entropy(expected := module.train()(batch), torch.tensor(labels)).backward()
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    found = network.pytorch.state_dict(Weights(gradients, buffers, weights.frozen))
    wanted = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
    for name, tensor in (wanted | {name: x for name, x in module.named_buffers() if x.is_floating_point()}).items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-4 * max(1, tensor.abs().max().item()), err_msg=name)
    evaluated = apply(weights.params, buffers, inputs, train=False, frozen=shared["frozen"])[0]
    np.testing.assert_allclose(evaluated, module.eval()(batch).detach(), atol=1e-4)


def images(count=5, *shape):
    return np.random.default_rng(0).standard_normal((count, *(shape or (8, 8, 1))), np.float32)


def test_a_cnn_with_batch_norm_takes_pytorchs_step():
    assert_same_step(*twins(Cnn), images())


def _mixed(x):
    a, b = x.chunk(2, dim=1)
    y = torch.cat([a * torch.sigmoid(b).detach(), F.gelu(b) - 0.5 * a, F.elu(a), F.selu(b), F.leaky_relu(a, 0.2)], 1)
    y = (
        F.relu6(4 * y)
        + F.hardswish(y)
        + F.silu(y) * F.hardsigmoid(y)
        + F.softplus(y, 100)
        + F.mish(99 * y) / 99
        + torch.tanh(y).clamp(-0.3, 0.4)
    )
    return F.normalize(y.permute(0, 2, 3, 1)[:, 1:, ::2].softmax(1) - y.mean((1, 2, 3), keepdim=True), dim=-1)


def _pools(x):
    pooled = [F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 2, ceil_mode=True)]
    pooled += [F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.avg_pool2d(x, (2, 3), 3, 1, ceil_mode=True)]
    pooled += [
        F.adaptive_avg_pool2d(x, (3, 9)),
        F.adaptive_max_pool2d(x, 2),
        F.local_response_norm(F.pad(x, (1, 0)), 3),
    ]
    return torch.cat([own.flatten(1) for own in pooled], 1)


STEPS = {
    "elementwise": lambda: _mixed,
    "pools": lambda: _pools,
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(6, 6, 3, groups=6, padding="same", dilation=2),
        nn.Conv2d(6, 4, (1, 3), stride=(2, 1), groups=2, bias=False),
        nn.PReLU(4),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 3, padding=1),
        nn.BatchNorm1d(3),
        nn.MaxPool1d(2),
    ),
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 6),
        nn.InstanceNorm2d(6, affine=True),
        nn.LayerNorm([7, 7]),
        nn.Flatten(),
        nn.Linear(294, 9),
        nn.BatchNorm1d(9, momentum=0.3, affine=False),
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_operations_equal_pytorchs(name):
    assert_same_step(*twins(lambda: Around(STEPS[name]())), images())


def test_a_text_model_with_tied_and_frozen_weights():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first, self.second = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.first.bias.requires_grad = False

        def forward(self, tokens):
            return self.second(self.first(self.table(tokens.clamp(min=0)).mean(1)).tanh())

    network, weights, module = twins(Words, (6,), kind="text", vocab_size=9)
    assert jax.tree.map(np.shape, weights.frozen) == {"first": {"bias": (4,)}}
    assert_same_step(network, weights, module, np.random.default_rng(0).integers(-1, 9, (5, 6), np.int32))


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("vgg11_bn", "mobilenet_v2", "mobilenet_v3_small")),
    ],
)
def test_torchvisions_networks_take_pytorchs_step(name):
    options = {} if name == "resnet18" else {"dropout": 0}

    def smooth():
        """Among a million inputs of ReLUs, one is often so near 0 that rounding decides its gradient."""
        module = torchvision.models.get_model(name, num_classes=4, **options)
        for layer in list(module.modules()):
            for key, child in layer.named_children():
                setattr(layer, key, nn.Softplus(5) if isinstance(child, nn.ReLU | nn.ReLU6) else child)
        return module

    assert_same_step(*twins(smooth, (32, 32, 3)), images(16, 32, 32, 3))


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_dropout_drops_its_share_in_training_alone(layer):
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.drop = nn.Parameter(torch.ones(())), layer(0.25)

        def forward(self, x):
            return self.drop(self.gain * x).flatten(1)

    network, ones = network_of(Dropped, (2, 1, 2)), jnp.ones((2000, 2, 1, 2))
    one, other = (network.apply(*network.init(0), ones, train=True, key=jax.random.key(n))[0] for n in (1, 2))
    np.testing.assert_allclose(np.unique(one), [0, 4 / 3], rtol=1e-6)
    assert np.mean(one == 0) == pytest.approx(0.25, abs=0.03) and np.mean(one != other) > 0.3
    assert (one[:, 0] == one[:, 1]).all() == (layer is nn.Dropout2d)
    assert (network.apply(*network.init(0), ones, train=False)[0] == 1).all()


def _without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (nn.ConvTranspose2d(6, 2, 2), r"operation `convolution` in `step` \(ConvTranspose2d\)"),
        (lambda x: x.cumsum(1), "operation `cumsum`"),
        (nn.MaxPool2d(2, dilation=2), "`max_pool2d` with dilation"),
        (lambda x: x if x.sum() > 0 else -x, "must not branch"),
        (Doubled.apply, "DoubledBackward, a gradient written by hand"),
        (_without_gradient, "torch.no_grad"),
        (lambda x: x * random.random(), "random numbers outside PyTorch"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(step, message):
    with pytest.raises(fljax.InputError, match=message):
        network_of(lambda: Around(step))


def test_a_final_softmax_is_refused_and_dropout_in_evaluation_is_named():
    with pytest.raises(fljax.InputError, match="Remove the softmax"):
        network_of(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Softmax(1)))
    with pytest.warns(UserWarning, match=r"stays on in evaluation.*self\.training"):
        network_of(lambda: Around(F.dropout))


def first_kernel(model, seed):
    return build_network(as_model(model), {}, input_shape=(8, 8, 1), num_classes=4).init(seed)[0]["out"]["weight"]


def test_each_seed_draws_its_own_weights_and_a_live_modules_own_do_not_count():
    for one, same in (Cnn, Cnn), (Cnn(), Cnn()):
        np.testing.assert_array_equal(first_kernel(one, 1), first_kernel(same, 1))
        assert not np.allclose(first_kernel(one, 1), first_kernel(one, 2))


def test_a_live_module_keeps_its_scheme_of_initial_weights():
    module = Cnn()
    nn.init.normal_(module.out.weight, std=2)
    with pytest.warns(UserWarning, match="each seed shuffles them"):
        one, other = first_kernel(module, 1), first_kernel(module, 2)
    assert not np.allclose(one, other) and one.std() == pytest.approx(2, rel=0.15)


def test_a_trained_model_goes_back_into_the_module_and_starts_another_study(tmp_path):
    study, data = tiny.study(model=Cnn(dropout=0.2), rounds=4, version="1", attack="badnets"), tiny.dataset()
    results = fljax.run(study, tmp_path / "a")
    [cell] = results.cells.itertuples()
    trained, module = results.model(cell.cell, Cnn), Cnn().eval()
    module.load_state_dict(trained.state_dict())
    answers = module(torch.tensor(trained.inputs(data.x_test))).argmax(1).numpy()
    assert np.mean(answers == data.y_test) == pytest.approx(cell.accuracy) and cell.accuracy > 0.8
    again = fljax.federation(study, model=Cnn(dropout=0.2))
    assert list(fljax.run(study, tmp_path / "a", model=Cnn(dropout=0.2)).cells["cell"]) == [cell.cell]

    torch.save({f"module.{name}": x for name, x in module.state_dict().items()}, tmp_path / "parallel.pt")
    stored = fljax.federation(study, start_from=results.path / "cells" / cell.cell).first_model
    assert not np.allclose(stored, again.first_model)
    for start in module.state_dict(), tmp_path / "parallel.pt":
        np.testing.assert_array_equal(fljax.federation(study, start_from=start).first_model, stored)
    with pytest.raises(fljax.InputError, match=r"holds another model.*out\.weight"):
        fljax.federation(study, start_from=Cnn(5).state_dict())
    torch.save({"epoch": 3, "model": module.state_dict()}, tmp_path / "more.pt")
    with pytest.raises(fljax.InputError, match="holds the keys epoch, model"):
        fljax.federation(study, start_from=tmp_path / "more.pt")


def test_a_module_from_a_plugin_under_privacy_and_a_rule_that_reads_the_last_layer(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import fljax\nfrom torch import nn\n\n@fljax.model\ndef mine(num_classes, width=8):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, num_classes))\n"
    )
    settings = {"plugins": ["mine.py"], "model": {"name": "mine", "width": 16}, "aggregator": "flare", "rounds": 6}
    path = tiny.study_file(tmp_path, **settings, privacy={"level": "example", "noise": 0.1, "clip": 10})
    results = fljax.run(path, tmp_path / "out")
    assert results.cells["accuracy"][0] > 0.6
    assert results.model(results.cells["cell"][0]).state_dict()["1.weight"].shape == (16, 64)
