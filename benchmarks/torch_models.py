"""PyTorch modules that fljax trains, each under the name of the same network written for fljax."""

import torchvision
from torch import nn

from benchmarks import work


def normed_cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(3, 32), *stage(32, 64), nn.Flatten(), nn.Linear(64 * 8 * 8, work.CLASSES))


def resnet18() -> nn.Module:
    """torchvision's, with the first layers that it usually gets for small images."""
    module = torchvision.models.resnet18(num_classes=work.CLASSES)
    module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return module


MODELS = {"normed_cnn": normed_cnn, "resnet18": resnet18}
