import jax
import numpy as np

from fljax.models import MODELS, build_network
from fljax.models.tuned import windows

DEEP = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2", "densenet121")


def network(name, shape=(32, 32, 3), classes=10, precision="float32", **options):
    return build_network(MODELS.find(name), options, input_shape=shape, num_classes=classes, precision=precision)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def stock_conv(x, kernel, stride, padded=True):
    return windows.stock_conv(x, kernel, windows.Window.square(len(kernel), stride, padded))


def stock_max_pool(x, size):
    pad = ((size - 1) // 2,) * 2
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), pad, pad, (0, 0)])
