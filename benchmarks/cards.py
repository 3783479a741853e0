"""NVIDIA cards that XLA can compile for without one, and what the compiled program tells of its cost."""

import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    float_units: int
    threads: int
    shared_bytes: int
    gigahertz: float
    gigabytes_per_second: int
    cache_mib: int
    memory_gib: int

    def device(self) -> jax.Device:
        """A device that programs can be compiled for, and not run on."""
        facts = {
            "core_count": self.multiprocessors,
            "fpus_per_core": self.float_units,
            "threads_per_core_limit": self.threads,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "shared_memory_per_core": self.shared_bytes,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": self.shared_bytes - (1024 if self.capability >= (8, 0) else 0),
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "clock_rate_ghz": self.gigahertz,
            "memory_bandwidth": self.gigabytes_per_second * 10**9,
            "l2_cache_size": self.cache_mib * 2**20,
            "device_memory_size": self.memory_gib * 2**30,
            "cuda_compute_capability": "{{major: {} minor: {}}}".format(*self.capability),
        }
        described = " ".join(f"{name}: {value}" for name, value in facts.items())
        config = f'platform_name: "CUDA" dnn_version_info {{major: 9 minor: 10}} gpu_device_info {{{described}}}'
        return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


CARDS = {
    "h100": Card((9, 0), 132, 128, 2048, 228 * 2**10, 1.98, 3352, 50, 79),
    "a100": Card((8, 0), 108, 64, 2048, 164 * 2**10, 1.41, 1555, 40, 39),
    "t4": Card((7, 5), 40, 64, 1024, 64 * 2**10, 1.59, 320, 4, 15),
}
CALLS = {
    "convForward": "forward",
    "convBiasActivationForward": "forward",
    "convBackwardInput": "input gradient",
    "convBackwardFilter": "kernel gradient",
}
_KERNEL = re.compile(r"%(\S+) = (.*?) (fusion|custom-call|copy|transpose|while)\((.*)")


def convolutions(program: str) -> list[tuple[str, str]]:
    """The window and the kind of each call to cuDNN."""
    found = re.findall(r'window=\{size=(\w+).*custom_call_target="__cudnn\$(\w+)"', program)
    found += [pair[::-1] for pair in re.findall(r'"__cudnn\$(\w+)".*window=\{size=(\w+)', program)]
    return [(window, CALLS.get(call, call)) for window, call in found]


def step_bytes(program: str) -> int:
    """What the kernels of one local step write. Small networks are bound by memory, so this stands in for time.

    Libraries' scratch space is left out, and so is poisoning, which few steps do.
    """
    bodies = {text.split()[0]: _KERNEL.findall(text) for text in re.split(r"\n(?=%)", program)[1:]}

    def body(attributes: str) -> str:
        return re.findall(r"body=([^,]+)", attributes)[0]

    def written(name: str, trips: int) -> int:
        total = 0
        for kernel, shapes, operation, attributes in bodies[name]:
            if operation == "while":  # within the step, as over a text's tokens
                total += written(body(attributes), trips * int(re.findall(r'"n":"(\d+)"', attributes)[0]))
                continue
            arrays = re.findall(r"[a-z]+?(\d*)\[([\d,]*)\]", shapes)[: 1 if operation == "custom-call" else None]
            size = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes))) for bits, axes in arrays)
            total += size * (1 if "update_slice" in kernel else trips)  # a loop fills such an array once
        return total

    loops = [(body(rest), rest) for own in bodies.values() for _, _, operation, rest in own if operation == "while"]
    around = [name for name, attributes in loops if "jit(step" not in attributes]
    return written(max(around, key=lambda name: sum("jit(step" in kernel[3] for kernel in bodies[name])), 1)
