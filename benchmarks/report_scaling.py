"""Times `write_report` on synthetic studies of 250 and 2,500 cells. Linear time gives a ratio of 10 or less."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fljax.report
from fljax.columns import CELL_COLUMNS, FACT_COLUMNS, KEYS, METRICS, ROUND_COLUMNS
from fljax.report.inputs import StudyData

RULES = ("fedavg", "trimmed_mean", "krum", "fltrust", "attention")
ATTACKS = ("none", "sign_flip", "gaussian", "badnets")
DATASETS = ("mnist", "fashion_mnist", "svhn", "cifar10", "gtsrb")
MODELS = ("mlp", "lenet", "simple_cnn", "resnet18", "mobilenet")


def synthetic(
    cells: int, *, rounds: int = 500, rules: tuple[str, ...] = RULES, attacks: tuple[str, ...] = ATTACKS, seeds: int = 5
) -> StudyData:
    """Made-up results: as many tasks as it takes to have `cells` cells, evaluated every 10 rounds."""
    random = np.random.default_rng(0)
    matrix = itertools.product(DATASETS, MODELS, range(1, seeds + 1), rules, attacks)
    table = pd.DataFrame(itertools.islice(matrix, cells), columns=["dataset", "model", "seed", "aggregator", "attack"])
    table = table.assign(cell=[f"{row:012x}" for row in table.index], status="done", provenance="original")
    rule, attack = (pd.factorize(table[key])[0] for key in ("aggregator", "attack"))
    harm = random.uniform(0, 0.5, (len(rules), len(attacks)))[rule, attack] * (table["attack"] != "none").to_numpy()
    final = (0.9 - harm - random.uniform(0, 0.05, len(table)))[:, None]
    step = np.arange(1, rounds + 1)
    accuracy = np.where(
        (step % 10 == 0) | (step == rounds), 0.1 + (final - 0.1) * (1 - np.exp(-5 * step / rounds)), np.nan
    )
    asr = np.where(table["attack"].isin(["none", "badnets"]).to_numpy()[:, None], 2 * harm[:, None] * accuracy, np.nan)
    attackers = random.integers(0, 4, accuracy.shape)
    columns = dict(accuracy=accuracy, loss=-np.log(accuracy), ece=(1 - accuracy) / 5, worst_client_accuracy=accuracy**2)
    columns |= dict(asr=asr, ttlr=0.1 + 0.9 * asr, attackers=attackers, attacker_weight=attackers * harm[:, None] / 5)
    history = table.loc[table.index.repeat(rounds), list(KEYS)].reset_index(drop=True)
    history = history.assign(round=np.tile(step, len(table)), invalid_rows=0, weight_entropy=2.0)
    history = history.assign(**{name: values.ravel() for name, values in columns.items()})
    table = table.assign(rounds=rounds, **{name: columns[name][:, -1] for name in METRICS if name in columns})
    facts = table.assign(
        num_classes=10, f=2, reference=table["aggregator"] == "oracle", error=None, environment="made up"
    )
    facts = facts.assign(clean=table["attack"] == "none", backdoor=table["attack"] == "badnets")
    facts["seen_in_fitting"] = (table["attack"] != "gaussian").astype(object).where(table["aggregator"] == "attention")
    present = pd.DataFrame({"round": np.repeat(step, 10), "client": (np.arange(10 * rounds) * 3) % 20})
    weights = present.assign(malicious=present["client"] < 5, weight=random.dirichlet(np.ones(10), rounds).ravel())
    mix = random.multinomial(500, random.dirichlet(np.ones(10), 20))
    return StudyData(
        "Synthetic study",
        table.reindex(columns=list(CELL_COLUMNS)),
        history.reindex(columns=list(ROUND_COLUMNS)),
        facts.set_index("cell").reindex(columns=list(FACT_COLUMNS)),
        class_mix=lambda cell: mix,
        client_weights=lambda cell: weights,
    )


def main() -> None:
    seconds = []
    for cells in (250, 2500):
        data = synthetic(cells)
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            fljax.report.write_report(data, Path(folder))
            seconds.append(time.perf_counter() - start)
        print(f"{cells:>5} cells: {seconds[-1]:.1f} s")
    print(f"ratio: {seconds[1] / seconds[0]:.1f} for 10 times the cells")


if __name__ == "__main__":
    main()
