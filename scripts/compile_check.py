"""Compiles real rounds for NVIDIA cards on a machine that has none, and prints their memory and calls to cuDNN.

It needs the `cards` extra. It fails if the compiler does, or if a kernel's gradient has become a forward convolution
with a window as large as the image, for which cuDNN has no tuned code.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.experimental import topologies

import fljax
from benchmarks.records import KEEP_HELP, Row, keep, markdown_row
from fljax.aggregators import AGGREGATORS, PRE_AGGREGATORS
from fljax.attacks import ATTACKS
from fljax.engine.local.client import only
from fljax.engine.task import chunk_size
from fljax.models import MODELS, default_model
from fljax.tree import PyTree
from tests.models import folders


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
TRIGGERS = {"images": "badnets", "tables": "feature_trigger", "text": "word_trigger", "next_token": "word_trigger"}
SOURCES = {
    "images": (folders.resnet_folder, "timm/resnet18.a1_in1k"),
    "text": (folders.bert_folder, "sentence-transformers/all-MiniLM-L6-v2"),
    "next_token": (folders.gpt2_folder, "distilbert/distilgpt2"),
}
"""A pretrained model for each kind of data: what makes a tiny one, and the name of a published one."""
HEADER = "card | model | data | precision | lanes | conv | rule | attack | memory | cuDNN calls | compiling"


class Case(NamedTuple):
    card: str
    model: str = "mlp"
    """`pretrained` has what it trains after a colon."""
    data: str = "images"
    precision: str = "float32"
    lanes: int = 10
    conv: str = "grouped"
    rule: str = "fedavg"
    """With any pre-aggregator before a `+`."""
    attack: str = ""
    """By default a backdoor that fits the data."""


def dataset(data: str, folder: Path) -> dict[str, object]:
    """Random images like CIFAR-10's, rows of 100 numbers, or texts of 60 words."""
    random, labels = np.random.default_rng(0), np.arange(6000) % 10
    if data == "images":
        images = random.integers(0, 256, (6000, 32, 32, 3), np.uint8)
        return {"name": fljax.Dataset(images, labels, images[:2000], labels[:2000]), "augment": "crop_flip"}
    if data == "tables":
        table, keys = pd.DataFrame(random.normal(size=(6000, 100)).round(2)).add_prefix("x"), {}
    else:
        words = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", repeat=2)]
        table, keys = pd.DataFrame({"x": map(" ".join, random.choice(words, (6000, 60)))}), {"text": "x"}
    table.assign(y=labels).to_csv(folder / "data.csv", index=False)
    return {"name": folder / "data.csv", **keys, **({} if data == "next_token" else {"label": "y"})}


def federation(case: Case, folder: Path, published: bool) -> fljax.Federation:
    """The case as an accelerator would run it."""
    name, _, train = case.model.partition(":")
    model = {"name": name}
    if train:
        make, source = SOURCES[case.data]
        model |= {"source": source if published else str(make(folder / "model")), "train": train}
    *pre, rule = case.rule.split("+")
    untrained = {"fit": {"rounds": 1, "steps": 0, "attacks": []}} if AGGREGATORS.find(rule).prepare else {}
    made = fljax.federation(
        dataset=dataset(case.data, folder),
        model=model,
        precision=case.precision,
        aggregator={"name": rule, "pre": pre, **untrained},
        attack=case.attack,
        clients={"total": case.lanes, "per_round": case.lanes},
        attackers={"count": 1},
        execution={"lanes": case.lanes, "conv": case.conv},
    )
    task, lanes = dataclasses.replace(made.task, chunk=chunk_size("gpu")), made.lanes
    return dataclasses.replace(made, task=task, lanes=dataclasses.replace(lanes, differentiable=False))


def stand_in(_: object, shapes: PyTree, *arrays: PyTree, **settings: object) -> PyTree:
    """For a call to the host, which cannot be lowered without a card. It keeps the work on both sides alive."""
    total = sum(jnp.sum(leaf, dtype=np.float32) for leaf in jax.tree.leaves(arrays))
    return jax.tree.map(lambda like: jnp.full(like.shape, total).astype(like.dtype), shapes)


@mock.patch("jax.pure_callback", stand_in)
def compile_case(case: Case, published: bool) -> list[str]:
    """The columns after the case's own."""
    with tempfile.TemporaryDirectory() as folder:
        made = federation(case, Path(folder), published)
    on_card = jax.sharding.SingleDeviceSharding(CARDS[case.card].device())
    arguments = made, made.first_state(), only(made.plans(1, 1))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), arguments)
    began = time.perf_counter()
    with mock.patch("jax.default_backend", return_value="gpu"):
        compiled = fljax.Federation.round.lower(*shapes).compile()
    convolutions = re.findall(r'window=\{size=(\w+).*custom_call_target="__cudnn\$(\w+)"', compiled.as_text())
    convolutions += [found[::-1] for found in re.findall(r'"__cudnn\$(\w+)".*window=\{size=(\w+)', compiled.as_text())]
    weights = jax.tree.leaves([made.task.net.params.shapes, made.task.net.network.frozen_shapes])
    widest = max((leaf.shape[0] for leaf in weights if leaf.ndim == 4), default=0)
    if wide := sorted({window for window, _ in convolutions if max(map(int, window.split("x"))) > widest}):
        sys.exit(f"image-sized windows: {', '.join(wide)}")
    calls, memory = collections.Counter(CALLS.get(call, call) for _, call in convolutions), compiled.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    counted = ", ".join(f"{count} {call}" for call, count in sorted(calls.items())) or "none"
    return [f"{total / 1e9:.2f} GB", counted, f"{time.perf_counter() - began:.0f} s"]


def in_a_child(case: Case, published: bool) -> Row | None:
    """Print the case's row, and return it if it compiled. A failed check in the compiler aborts its process."""
    case = case._replace(attack=case.attack or TRIGGERS[case.data])
    command = [sys.executable, __file__, "--case", json.dumps(case), *["--published"] * published]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_TRACEBACK_FILTERING": "off"}  # the last line is then the error
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    fatal = [line for line in child.stderr.splitlines() if "Check failed" in line] or child.stderr.splitlines()[-1:]
    columns = [f"FAILED ({child.returncode}): {''.join(fatal[:1])}"] if child.returncode else json.loads(child.stdout)
    print(markdown_row([*case, *columns]), flush=True)
    return None if child.returncode else dict(zip(HEADER.split(" | "), map(str, [*case, *columns]), strict=True))


def component_cases(card: str) -> list[Case]:
    """Every rule, pre-aggregator and attack at least once, but for those with `host=True`, which no card runs."""
    rules = [rule.name for rule in AGGREGATORS if not rule.host]
    rules += [f"{step.name}+trimmed_mean" for step in PRE_AGGREGATORS if not step.host]
    attacks = [attack for attack in ATTACKS if not getattr(attack, "host", None)]
    pairs = itertools.islice(zip(*map(itertools.cycle, (rules, attacks)), strict=True), max(len(rules), len(attacks)))
    kinds = {attack.name: (getattr(attack, "kinds", None) or ["images"])[0] for attack in attacks}
    return [
        Case(card, default_model(kinds[attack.name]), kinds[attack.name], rule=rule, attack=attack.name)
        for rule, attack in pairs
    ]


def models() -> list[tuple[str, str]]:
    """Every model with each kind of data that it fits, and a pretrained one under each way of training."""
    ways = {"pretrained": [":all", ":head", ":lora"]}
    return [(model.name + way, data) for model in MODELS for data in model.kinds for way in ways.get(model.name, [""])]


def sample_cases() -> list[Case]:
    return [
        *(Case("h100", model.name, model.kinds[0]) for model in MODELS if not model.files),
        Case("h100", "pretrained:lora", "next_token"),
        Case("a100", "cnn4", "images", "bfloat16", 40, "patches", "nnm+krum", "neurotoxin"),
        Case("t4", "lenet", "images", "bfloat16", 10, "per_lane", "fedpareto", "gaussian"),
        Case("h100", "mlp", "tables", rule="trimmed_mean", attack="adaptive"),
    ]


def main() -> None:
    names = list(dict(models()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--models", nargs="*", choices=names, default=names)
    parser.add_argument("--data", nargs="+", choices=TRIGGERS, default=list(TRIGGERS))
    parser.add_argument("--published", action="store_true", help="download pretrained models, in place of tiny ones")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--lanes", nargs="+", type=int, default=[10, 40])
    parser.add_argument("--conv", nargs="+", default=["grouped"], help="strategies of execution.conv")
    parser.add_argument("--no-components", action="store_true", help="leave out the rounds of every rule and attack")
    parser.add_argument("--sample", action="store_true", help="every model for an H100, and a few other cases")
    parser.add_argument("--jobs", type=int, default=2, help="compilers at once")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.case:
        return print(json.dumps(compile_case(Case(*asked.case), asked.published)))
    chosen = [(model, data) for model, data in models() if model in asked.models and data in asked.data]
    axes = asked.cards, chosen, asked.precisions, asked.lanes, asked.conv
    cases = [Case(card, *pair, *others) for card, pair, *others in itertools.product(*axes)]
    cases += [] if asked.no_components else [case for card in asked.cards for case in component_cases(card)]
    print(f"| {HEADER} |\n{'|---' * len(HEADER.split('|'))}|", flush=True)
    with ThreadPoolExecutor(asked.jobs) as pool:
        rows = list(pool.map(in_a_child, sample_cases() if asked.sample else cases, itertools.repeat(asked.published)))
    if None in rows:
        sys.exit(f"{rows.count(None)} of {len(rows)} failed.")
    if asked.keep:
        words = " ".join(word for word in sys.argv[1:] if word != "--keep")
        keep("compiled", filter(None, rows), f'make compile-check ARGS="{words}"')


if __name__ == "__main__":
    main()
