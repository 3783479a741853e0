"""A convolution whose gradients reach cuDNN in the forms that it runs well, when each lane has a kernel of its own."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from fljax.models.tuned.windows import Slide, Tap, Window, padded, stock_conv


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, kernel: Array, window: Window) -> Array:
    return stock_conv(x, kernel, window)


def _backward(window: Window, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    groups = x.shape[-1] // kernel.shape[2]
    return input_gradient(g, kernel, window, x.shape), _kernel_gradient(x, g, window, groups)


conv.defvjp(lambda x, kernel, window: (stock_conv(x, kernel, window), (x, kernel)), _backward)


def _phase(slide: Slide, phase: int, side: int) -> tuple[int, Slide, tuple[int, int]]:
    """For one phase of the input: its first tap, its taps' slide over the gradient, and what to cut off then.

    The slide is padded equally at both ends, since for cuDNN XLA would otherwise make a padded copy.
    """
    shift, first = divmod(phase + slide.padding[0], slide.stride)
    size = len(range(first, slide.size, slide.stride))
    before, after = size - 1 - shift, -(-side // slide.stride) - slide.outputs(side) + shift
    pad = max(before, after, 0)
    return first, Slide(size, 1, (pad, pad)), (before - pad, after - pad)


def input_gradient(g: Array, kernel: Array, window: Window, shape: tuple[int, ...]) -> Array:
    """One convolution of stride 1 for each phase of the input.

    With groups, XLA's own is a single one over a gradient stuffed with zeros: at stride 2, four times the arithmetic.
    """
    *size, inputs, outputs = kernel.shape
    groups = shape[-1] // inputs
    turned = kernel.reshape(*size, inputs, groups, -1).swapaxes(2, 4).reshape(*size, outputs // groups, -1)
    phases: dict[Tap, Array] = {}
    for i, j in itertools.product(*map(range, window.strides)):
        top, down, tall = _phase(window.rows, i, shape[1])
        left, across, wide = _phase(window.columns, j, shape[2])
        if down.size and across.size:
            taps = jax.lax.slice(turned, (top, left, 0, 0), turned.shape, (*window.strides, 1, 1))
            phases[i, j] = padded(stock_conv(g, jnp.flip(taps, (0, 1)), Window(down, across)), tall, wide)
    return window.interleave(phases, shape)


def _stock_kernel_gradient(x: Array, g: Array, window: Window, groups: int) -> Array:
    kernel = jnp.zeros_like(x, shape=(*window.size, x.shape[-1] // groups, g.shape[-1]))
    return jax.vjp(lambda kernel: stock_conv(x, kernel, window), kernel)[1](g)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _kernel_gradient(x: Array, g: Array, window: Window, groups: int) -> Array:
    """Under `vmap`, the lanes become groups. JAX's rule makes a convolution with an image-sized window instead."""
    gradient = custom_vmap(functools.partial(_stock_kernel_gradient, window=window, groups=groups))

    @gradient.def_vmap
    def on_lanes(lanes: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        stacked = [a if own else jnp.broadcast_to(a, (lanes, *a.shape)) for a, own in zip(arrays, batched, strict=True)]
        x, g = (jnp.moveaxis(a, 0, 3).reshape(*a.shape[1:4], -1) for a in stacked)
        folded = _kernel_gradient(x, g, window, groups * lanes)
        return jnp.moveaxis(folded.reshape(*folded.shape[:3], lanes, -1), 3, 0), True

    return gradient(x, g)


_kernel_gradient.defvjp(  # `custom_vmap` has no gradient, which `jax.grad` of a whole round needs
    lambda x, g, *fixed: (_kernel_gradient(x, g, *fixed), (x, g)),
    lambda window, groups, saved, h: jax.vjp(lambda x, g: _stock_kernel_gradient(x, g, window, groups), *saved)[1](h),
)
