import math

from flax import nnx

import fljax


@fljax.model
class Linear(nnx.Module):
    def __init__(self, *, input_shape, num_classes, rngs):
        self.out = nnx.Linear(math.prod(input_shape), num_classes, rngs=rngs)

    def __call__(self, images):
        return self.out(images.reshape(len(images), -1))
