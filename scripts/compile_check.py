"""Compiles real rounds for NVIDIA cards on a machine that has none, and prints what they would need and do.

It needs the `cards` extra. It fails if the compiler does, if a step writes more bytes than in the kept table, or if a
kernel's gradient has become a forward convolution with a window as large as the image, which cuDNN runs badly.
"""

import argparse
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import yaml

import fljax
from benchmarks import cards, stock_models
from benchmarks.cards import CARDS
from benchmarks.records import KEEP_HELP, Row, keep, markdown_row, record
from fljax.aggregators import AGGREGATORS, PRE_AGGREGATORS
from fljax.attacks import ATTACKS
from fljax.engine.stacking import only
from fljax.engine.task import chunk_size
from fljax.models import MODELS, default_model
from fljax.registry import Component
from fljax.tree import PyTree
from tests.models import folders

TRIGGERS = {"images": "badnets", "tables": "feature_trigger", "text": "word_trigger", "next_token": "word_trigger"}
SOURCES = {
    "images": (folders.resnet_folder, "timm/resnet18.a1_in1k"),
    "text": (folders.bert_folder, "sentence-transformers/all-MiniLM-L6-v2"),
    "next_token": (folders.gpt2_folder, "distilbert/distilgpt2"),
}
"""A pretrained model for each kind of data: what makes a tiny one, and the name of a published one."""
WRITTEN, SHARED = "MB per example", "with shared weights"
HEADER = "card | model | data | precision | lanes | conv | rule | attack | algorithm | overrides | memory"
HEADER += f" | {WRITTEN} | {SHARED} | cuDNN calls | compiling"
OPTIONAL_STAGES = (
    "{privacy: {level: example, noise: 1}, clients: {send: [{name: top_k, error_feedback: true}, qsgd]}}",
    "{privacy: {level: local, noise: 1}, clients: {send: [random_k, sign], dropout: 0.2, stragglers: 0.5}}",
    "{privacy: {level: client, noise: 1}, clients: {total: 40}}",
    "{clients: {delay: {name: uniform, max: 2}}, attack: {name: groups, of: [badnets, ipm]}, attackers: {count: 2}}",
    "{partition: {name: iid, feature_shift: 0.3}}",
    "{topology: ring, aggregator: centered_clipping, attack: dissensus}",
    "{clients: {algorithm: ditto}}",
    "{clients: {private: [head]}}",
)
BATCH = 64
GROWTH = 1.02
"""How many times the kept bytes a step may write."""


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
    algorithm: str = "sgd"
    overrides: str = ""
    """Any other settings, as a YAML mapping."""


def dataset(data: str, folder: Path) -> dict[str, object]:
    """Random images like CIFAR-10's, rows of 100 numbers, or texts of 60 words."""
    random, labels = np.random.default_rng(0), np.arange(6000) % 10
    if data == "images":
        images = random.integers(0, 256, (6000, 32, 32, 3), np.uint8)
        return {
            "name": fljax.Dataset(images, labels, images[:2000], labels[:2000], published=True),
            "augment": "crop_flip",
        }
    if data == "tables":
        table, keys = pd.DataFrame(random.normal(size=(6000, 100)).round(2)).add_prefix("x"), {}
    else:
        words = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", repeat=2)]
        table, keys = pd.DataFrame({"x": map(" ".join, random.choice(words, (6000, 60)))}), {"text": "x"}
    table.assign(y=labels).to_csv(folder / "data.csv", index=False)
    return {"name": folder / "data.csv", **keys, **({} if data == "next_token" else {"label": "y"})}


def federation(case: Case, folder: Path, published: bool, shared: bool) -> fljax.Federation:
    """The case as an accelerator would run it, or if `shared`, with all of a step's examples on one lane."""
    name, _, train = case.model.partition(":")
    model = {"name": stock_models.MODELS.get(name, name)}
    if train:
        make, source = SOURCES[case.data]
        model |= {"source": source if published else str(make(folder / "model")), "train": train}
    *pre, rule = case.rule.split("+")
    untrained = {"fit": {"rounds": 1, "steps": 0, "attacks": []}} if AGGREGATORS.find(rule).prepare else {}
    lanes = 1 if shared else case.lanes
    clients = case.lanes * (1 if case.algorithm == "sgd" else 2)  # single steps are a loop only on fewer lanes
    study = dict(
        dataset=dataset(case.data, folder),
        model=model,
        precision=case.precision,
        aggregator={"name": rule, "pre": pre, **untrained},
        attack=case.attack,
        clients={
            "total": clients,
            "per_round": clients,
            "batch_size": BATCH * case.lanes // lanes,
            "algorithm": case.algorithm,
            "epochs": 2,  # or a large batch would be a client's only step
        },
        attackers={"count": 1},
        execution={"lanes": lanes, "conv": case.conv, "devices": 1},
    )
    made = fljax.federation(study, **yaml.safe_load(case.overrides) or {})
    task = dataclasses.replace(made.task, chunk=chunk_size("gpu"))
    return dataclasses.replace(made, task=task)


def stand_in(_: object, shapes: PyTree, *arrays: PyTree, **settings: object) -> PyTree:
    """For a call to the host, which cannot be lowered without a card. It keeps the work on both sides alive."""
    total = sum(jnp.sum(leaf, dtype=np.float32) for leaf in jax.tree.leaves(arrays))
    return jax.tree.map(lambda like: jnp.full(like.shape, total).astype(like.dtype), shapes)


@mock.patch("jax.pure_callback", stand_in)
def compiled_round(case: Case, published: bool, shared: bool = False) -> tuple[fljax.Federation, jax.stages.Compiled]:
    with tempfile.TemporaryDirectory() as folder:
        made = federation(case, Path(folder), published, shared)
    on_card = jax.sharding.SingleDeviceSharding(CARDS[case.card].device())
    arguments = made, made.first_state(), only(made.plans(1, 1))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), arguments)
    with mock.patch("jax.default_backend", return_value="gpu"):
        return made, fljax.Federation.round.lower(*shapes).compile()


def megabytes(case: Case, compiled: jax.stages.Compiled) -> str:
    """What the local step writes for each example, to three digits."""
    return f"{cards.step_bytes(compiled.as_text()) / (BATCH * case.lanes * 1e6):#.3g}"


def compile_case(case: Case, published: bool, compared: bool) -> list[str]:
    """The columns after the case's own."""
    began = time.perf_counter()
    made, compiled = compiled_round(case, published)
    seconds, convolutions = time.perf_counter() - began, cards.convolutions(compiled.as_text())
    weights = jax.tree.leaves([made.task.net.params.shapes, made.task.net.network.frozen_shapes])
    widest = max((leaf.shape[0] for leaf in weights if leaf.ndim == 4), default=0)
    if wide := sorted({window for window, _ in convolutions if max(map(int, window.split("x"))) > widest}):
        sys.exit(f"image-sized windows: {', '.join(wide)}")
    calls, memory = Counter(call for _, call in convolutions), compiled.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    counted = ", ".join(f"{count} {call}" for call, count in sorted(calls.items())) or "none"
    shared = megabytes(case, compiled_round(case, published, shared=True)[1]) if compared else ""
    return [f"{total / 1e9:.2f} GB", megabytes(case, compiled), shared, counted, f"{seconds:.0f} s"]


def in_a_child(case: Case, published: bool, compared: bool) -> Row | None:
    """Print the case's row, and return it if it compiled. A failed check in the compiler aborts its process."""
    case = case._replace(attack=case.attack or TRIGGERS[case.data])
    command = [sys.executable, __file__, "--case", json.dumps([case, published, compared])]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_TRACEBACK_FILTERING": "off"}  # the last line is then the error
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    fatal = [line for line in child.stderr.splitlines() if "Check failed" in line] or child.stderr.splitlines()[-1:]
    columns = [f"FAILED ({child.returncode}): {''.join(fatal[:1])}"] if child.returncode else json.loads(child.stdout)
    print(markdown_row([*case, *columns]), flush=True)
    return None if child.returncode else dict(zip(HEADER.split(" | "), map(str, [*case, *columns]), strict=True))


def grown(rows: list[Row], kept: list[Row]) -> list[str]:
    """The cases whose steps write more than the kept ones did."""
    before = {tuple(row.get(name, "") for name in Case._fields): float(row[WRITTEN]) for row in kept}
    return [
        f"{row['model']} in {row['precision']} writes {row[WRITTEN]} {WRITTEN}, and wrote {limit}."
        for row in rows
        if (limit := before.get(tuple(row[name] for name in Case._fields))) and float(row[WRITTEN]) > GROWTH * limit
    ]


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
    def slowest_first(model: Component) -> bool:
        return model.name != "densenet121"  # or one compiler would end long after the others

    return [
        *(Case("h100", model.name, model.kinds[0]) for model in sorted(MODELS, key=slowest_first) if not model.files),
        Case("h100", "cnn2", lanes=40),
        Case("h100", "cnn2", precision="bfloat16", lanes=40),
        Case("h100", "bucketing_cnn"),
        Case("h100", "bucketing_cnn", algorithm="client_momentum"),
        Case("h100", "transformer", "text", algorithm="client_momentum"),
        Case("h100", "pretrained:lora", "next_token"),
        Case("a100", "cnn4", "images", "bfloat16", 40, "patches", "nnm+krum", "neurotoxin"),
        Case("t4", "lenet", "images", "bfloat16", 10, "per_lane", "fedpareto", "gaussian"),
        Case("h100", "mlp", "tables", rule="trimmed_mean", attack="adaptive"),
        Case("h100", "mlp", rule="krum", attack="evade"),
        *(Case("h100", overrides=overrides) for overrides in OPTIONAL_STAGES),
        Case("h100", "mlp", "tables", attack="sign_flip", overrides="{dataset.task: regression}"),
        Case("h100", "cnn2", overrides=OPTIONAL_STAGES[0]),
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
    parser.add_argument("--algorithms", nargs="+", default=["sgd"], help="client_momentum has one-step rounds")
    parser.add_argument("--no-components", action="store_true", help="leave out the rounds of every rule and attack")
    parser.add_argument("--sample", action="store_true", help="every model for an H100, and a few other cases")
    parser.add_argument("--no-shared", action="store_true", help="do not compile the twins with shared weights")
    parser.add_argument("--jobs", type=int, default=2, help="compilers at once")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.case:
        return print(json.dumps(compile_case(Case(*asked.case[0]), *asked.case[1:])))
    chosen = [(model, data) for model, data in models() if model in asked.models and data in asked.data]
    axes = asked.cards, chosen, asked.precisions, asked.lanes, asked.conv, asked.algorithms
    cases = [Case(card, *pair, *others, algorithm=last) for card, pair, *others, last in itertools.product(*axes)]
    twinned = (
        [] if asked.no_shared else [case for case in (sample_cases() if asked.sample else cases) if not case.attack]
    )
    cases += [] if asked.no_components else [case for card in asked.cards for case in component_cases(card)]
    print(f"| {HEADER} |\n{'|---' * len(HEADER.split('|'))}|", flush=True)
    with ThreadPoolExecutor(asked.jobs) as pool:
        cases = sample_cases() if asked.sample else cases
        rows = list(pool.map(lambda case: in_a_child(case, asked.published, case in twinned), cases))
    if None in rows:
        sys.exit(f"{rows.count(None)} of {len(rows)} failed.")
    if asked.keep:
        words = " ".join(word for word in sys.argv[1:] if word != "--keep")
        keep("compiled", filter(None, rows), f'make compile-check ARGS="{words}"')
    before = record("compiled")
    if asked.published or before["software"]["libraries"]["jax"] != jax.__version__:
        print("The kept bytes are of another JAX or of other models, so they are not compared.")
    elif faults := grown(list(filter(None, rows)), before["rows"]):
        sys.exit("\n".join([*faults, "If that is meant, keep the new table: ARGS='--sample --keep'."]))


if __name__ == "__main__":
    main()
