import numpy as np

from fljax.models import MODELS, build_network

DEEP = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2", "densenet121")


def network(name, shape=(32, 32, 3), classes=10, precision="float32", **options):
    return build_network(MODELS.find(name), options, input_shape=shape, num_classes=classes, precision=precision)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
