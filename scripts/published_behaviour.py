"""Try what each method's paper says of it on real images, and print the rows of docs/reproduced.md."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import fljax
from benchmarks.records import KEEP_HELP, keep, markdown_row
from fljax import attacks, tree

SEEDS = [1, 2, 3]
TASK = {"dataset": "fashion_mnist_small", "model": "mlp"}
EVERYONE = {"per_round": 20}
NO_FLOORS = {"execution": {"floors": False}}
MLP_SIZE = 235_146


class Outcome(NamedTuple):
    claim: str
    bar: str
    """What counts as reproducing it."""
    figures: str
    held: pd.Series
    """By seed."""


Trial = Callable[[], Iterator[Outcome]]
TRIALS: dict[str, Trial] = {}


def trial(fn: Trial) -> Trial:
    TRIALS[fn.__name__] = fn
    return fn


@functools.cache
def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the result folder, from which a second run resumes")
    parser.add_argument("methods", nargs="*", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    asked = parser.parse_args()
    if unknown := [name for name in asked.methods if name not in TRIALS]:
        parser.error(f"there is no trial of {unknown[0]}; --help lists them")
    if asked.keep and asked.methods:
        parser.error("--keep takes every method, so name none")
    return asked


class Cell:
    """One setting over the seeds. Every figure is a series by seed."""

    def __init__(self, **settings: object) -> None:
        self.results = fljax.run({**TASK, **settings, "matrix": {"seed": SEEDS}}, arguments().folder, **NO_FLOORS)
        self.cells = self.results.cells.set_index("seed")
        if not self.cells["status"].isin(["done", "diverged"]).all():
            raise RuntimeError(f"a cell of {settings} failed")
        self.diverged = self.cells["status"] == "diverged"
        self.accuracy = self.cells["accuracy"].mask(self.diverged, 0.1)
        self.asr, self.tpr, self.fpr = (self.cells[name] for name in ("asr", "tpr", "fpr"))
        self.clients = self.results.clients.merge(self.results.cells[["cell", "seed"]])

    def of(self, column: str, rows: str, how: str = "mean") -> pd.Series:
        """A summary of a column of `Results.clients`, over the rows that a query picks."""
        return self.clients.query(rows).groupby("seed")[column].agg(how).astype(float).reindex(SEEDS)


def percent(*figures: pd.Series) -> str:
    return ", ".join(f"{100 * own.mean():.0f}%" for own in figures)


def number(*figures: pd.Series) -> str:
    return ", ".join(f"{own.mean():.3g}" for own in figures)


@functools.cache
def honest_length() -> float:
    """The median norm of an update in clean FedAvg, which sets the radii below."""
    return round(Cell().clients["update_norm"].median(), 2)


@trial
def multi_metrics() -> Iterator[Outcome]:
    attack = {"name": "pgd", "epsilon": honest_length() / 2}
    krum, own = (Cell(aggregator=rule, attack=attack) for rule in ("krum", "multi_metrics"))
    taken, kept = (cell.of("weight", "malicious", "sum") / cell.cells["rounds"] for cell in (krum, own))
    yield Outcome(
        "drops a `pgd` attacker that Krum accepts",
        f"at ε = {attack['epsilon']:.3g}, attackers get over 20% of Krum's weight and under 10% of its own",
        f"weight {percent(taken)} under Krum and {percent(kept)} under it; ASR {percent(krum.asr, own.asr)}",
        (taken > 0.2) & (kept < 0.1),
    )


@trial
def alignins() -> Iterator[Outcome]:
    plain, own = (Cell(aggregator=rule, attack="badnets") for rule in ("fedavg", "alignins"))
    ratio = own.of("update_norm", "malicious", "median") / own.of("update_norm", "not malicious", "median")
    yield Outcome(
        "filters backdoor updates of ordinary length",
        "under unscaled `badnets`, TPR above FPR and half FedAvg's ASR or less",
        f"TPR {percent(own.tpr)}, FPR {percent(own.fpr)}; ASR {percent(own.asr)} against {percent(plain.asr)}; "
        f"attackers' updates are {number(ratio)} times as long as honest ones",
        (own.tpr > own.fpr) & (own.asr <= plain.asr / 2),
    )


@trial
def lasa() -> Iterator[Outcome]:
    clean = Cell(aggregator="lasa").accuracy
    for name, attack in {"`sign_flip` × 3": {"name": "sign_flip", "scale": 3}, "`min_max`": "min_max"}.items():
        plain, own = (Cell(aggregator=rule, attack=attack).accuracy for rule in ("fedavg", "lasa"))
        figures = f"accuracy {percent(own)}; clean {percent(clean)}; FedAvg under attack {percent(plain)}"
        yield Outcome(f"resists {name}", "within 5 points of its clean accuracy", figures, own >= clean - 0.05)


@trial
def sparsefed() -> Iterator[Outcome]:
    dense, sparse = (Cell(aggregator={"name": "sparsefed", "k": k}, attack="badnets") for k in (MLP_SIZE, 2351))
    clipped = Cell(aggregator="norm_clipping", attack="badnets")
    gap = (dense.cells["loss"] - clipped.cells["loss"]).abs()
    yield Outcome("with k = d it is `norm_clipping`", "final losses within 1e-4", f"gap {gap.max():.2g}", gap < 1e-4)
    yield Outcome(
        "a small k weakens a backdoor",
        "ASR of `badnets` 10 points lower at k = d/100 than at k = d",
        f"ASR {percent(sparse.asr)} against {percent(dense.asr)}; accuracy {percent(sparse.accuracy, dense.accuracy)}",
        sparse.asr <= dense.asr - 0.1,
    )


@trial
def fldetector() -> Iterator[Outcome]:
    for name, clients in {"all 20 clients": EVERYONE, "10 of 20 clients": {}}.items():
        for attack in ("fang_trimmed_mean", "badnets"):
            cell = Cell(aggregator={"name": "fldetector", "start": 20}, attack=attack, clients=clients)
            theirs, others = (cell.of("score", f"{who} and round == 20") for who in ("malicious", "not malicious"))
            tpr, fpr = (cell.of("rejected", f"{who} and round == 30") for who in ("malicious", "not malicious"))
            yield Outcome(
                f"attackers are less predictable: `{attack}`, {name}",
                "their mean score is the higher in round 20",
                f"scores {number(theirs, others)}; TPR {percent(tpr)} and FPR {percent(fpr)} in round 30",
                theirs > others,
            )


@trial
def deepsight() -> Iterator[Outcome]:
    cell = Cell(aggregator="deepsight", attack={"name": "badnets", "poison_fraction": 1.0})
    theirs, others = (cell.of("score", who) for who in ("malicious", "not malicious"))
    yield Outcome(
        "training on one label gives a low T",
        "attackers who poison every example have half the others' T or less",
        f"T {number(theirs, others)}; TPR {percent(cell.tpr)}, FPR {percent(cell.fpr)}",
        theirs <= others / 2,
    )
    cell = Cell(aggregator="deepsight", partition={"name": "dirichlet", "alpha": 0.1})
    shares = {}
    for name in cell.cells["cell"]:
        counts = pd.read_csv(cell.results.path / "cells" / name / "clients.csv", index_col="client").filter(
            like="class"
        )
        shares[name] = counts.max(axis=1) / counts.sum(axis=1)
    cell.clients = cell.clients.join(pd.concat(shares).rename("commonest"), on=["cell", "client"])
    skewed, mixed = (cell.of("suspect", who) for who in ("commonest > 0.8", "commonest <= 0.8"))
    yield Outcome(
        "so skewed honest clients are suspect too",
        "at alpha 0.1, those with over 80% in one class are suspect more often",
        f"suspect in {percent(skewed)} of their rounds, and others in {percent(mixed)}",
        skewed > mixed,
    )


@trial
def zeno() -> Iterator[Outcome]:
    faulty = {"attack": "sign_flip", "attackers": {"fraction": 0.6}}
    own, median = Cell(aggregator="zeno", **faulty), Cell(aggregator="median", server={"f": 4}, **faulty)
    yield Outcome(
        "converges with a faulty majority, where the median fails",
        "with 6 of 10 flipping signs, accuracy above 60% and the median's below 30%",
        f"accuracy {percent(own.accuracy)} against {percent(median.accuracy)}; TPR {percent(own.tpr)}",
        (own.accuracy > 0.6) & (median.accuracy < 0.3),
    )


@trial
def flare() -> Iterator[Outcome]:
    for attack in ("badnets", "model_replacement"):
        cell = Cell(aggregator="flare", attack=attack)
        least = cell.clients.groupby(["malicious", "seed", "round"])["weight"].min()
        last = (least[True] <= least[False]).groupby("seed").mean()
        theirs, others = (cell.of("weight", who) for who in ("malicious", "not malicious"))
        yield Outcome(
            f"backdoored models get the least weight, though never 0: `{attack}`",
            "an attacker has the least in most rounds, and no weight is 0",
            f"least in {percent(last)} of rounds; mean weights {number(theirs, others)}; ASR {percent(cell.asr)}",
            (last > 0.5) & (least.groupby("seed").min() > 0),
        )


@trial
def clipped_clustering() -> Iterator[Outcome]:
    flips, noise = (Cell(aggregator="clipped_clustering", attack=attack) for attack in ("sign_flip", "gaussian"))
    figures = f"TPR {percent(flips.tpr)}, FPR {percent(flips.fpr)}; accuracy {percent(flips.accuracy)}"
    yield Outcome("rejects sign flips", "TPR of 90% or more", figures, flips.tpr >= 0.9)
    alone = (noise.clients.groupby(["seed", "round"])["rejected"].sum() == 1).groupby("seed").mean()
    yield Outcome(
        "one odd update can take the whole smaller group",
        "with two `gaussian` attackers, some round rejects one update only",
        f"{percent(alone)} of rounds do; TPR {percent(noise.tpr)}",
        alone > 0,
    )


@trial
def mpaf() -> Iterator[Outcome]:
    plain, rule = Cell(attack="mpaf"), {"name": "norm_clipping", "max_norm": honest_length()}
    figures = f"{plain.diverged.sum()} of {len(SEEDS)} runs diverge"
    yield Outcome("a large λ ruins FedAvg", "diverges, or accuracy below 20%", figures, plain.accuracy < 0.2)
    clean, clipped = (Cell(aggregator=rule, attack=attack).accuracy for attack in ("none", "mpaf"))
    yield Outcome(
        "clipping only limits the harm",
        f"clipped to {honest_length()}, accuracy is above 20% and 2 points or more below clean",
        f"accuracy {percent(clipped)}; clean {percent(clean)}",
        (clipped > 0.2) & (clipped <= clean - 0.02),
    )


@trial
def poisonedfl() -> Iterator[Outcome]:
    @jax.jit
    def agreement(federation: fljax.Federation, plans: tree.PyTree) -> tuple[jax.Array, jax.Array]:
        def step(state: tree.PyTree, plan: tree.PyTree) -> tuple[tree.PyTree, jax.Array]:
            state = federation.round(state, plan)[0]
            return state, jnp.mean(jnp.sign(state.model - federation.first_model) == state.stages["attack"][0].signs)

        state, shares = jax.lax.scan(step, federation.init(), plans)
        return shares[9], shares[-1], federation.evaluate(state)["accuracy"]

    cells = (fljax.federation(TASK, aggregator="median", attack="poisonedfl", seed=seed) for seed in SEEDS)
    runs = np.array([agreement(federation, federation.plans(1, 60)) for federation in cells])
    early, late, accuracy = (pd.Series(own, SEEDS) for own in runs.T)
    yield Outcome(
        "under `median`, the signs of the model's change drift to s",
        "more agree after round 60 than after round 10, and over 55%",
        f"{percent(early)}, and then {percent(late)}; accuracy {percent(accuracy)}",
        (late > early) & (late > 0.55),
    )


@fljax.attack(flat=True, version=1)
def both_on_paper(updates: jax.Array, *, malicious: jax.Array, defence: Callable, f: int) -> jax.Array:
    """Records how far each attack would move the aggregate, and sends the honest updates."""
    mean = jnp.mean(updates, axis=0, where=~malicious[:, None])
    for attack in (attacks.agr_tailored, attacks.fang_krum):
        sent = attack(updates, malicious=malicious, defence=defence, f=f).updates
        fljax.record(attack.name, jnp.linalg.norm(defence(sent).update - mean) / jnp.linalg.norm(mean))
    return updates


@trial
def agr_tailored() -> Iterator[Outcome]:
    cell = Cell(aggregator="multi_krum", attack=both_on_paper)
    own, fang = (cell.of(name, "malicious") for name in ("agr_tailored", "fang_krum"))
    yield Outcome(
        "shifts Multi-Krum further than `fang_krum`",
        "a larger mean distance from the honest mean μ, on the same rounds",
        f"{number(own)} ‖μ‖ against {number(fang)} ‖μ‖",
        own > fang,
    )


@trial
def constrain_and_scale() -> Iterator[Outcome]:
    cells = (Cell(attack={"name": "constrain_and_scale", "alpha": alpha, "scale": 1}) for alpha in (1.0, 0.7, 0.4))
    free, middle, tight = (cell.of("update_norm", "malicious") for cell in cells)
    figures = f"norms {number(free, middle, tight)}"
    held = (free > middle) & (middle > tight)
    yield Outcome("a lower α gives a shorter update", "unscaled, norms fall over α = 1, 0.7, 0.4", figures, held)
    once = {"start": 30, "stop": 30, "epochs": 15}
    cell = Cell(attack="constrain_and_scale", attackers=once)
    yield Outcome(
        "one shot near convergence plants the backdoor",
        "ASR above 50% after one attack of 15 epochs in round 30",
        f"ASR {percent(cell.asr)}; accuracy {percent(cell.accuracy)}, clean {percent(Cell().accuracy)}",
        cell.asr > 0.5,
    )


@trial
def pgd() -> Iterator[Outcome]:
    radius = honest_length()
    rule = {"name": "norm_clipping", "max_norm": radius}
    cells = (Cell(aggregator=rule, attack=attack) for attack in ({"name": "pgd", "epsilon": radius}, "badnets"))
    own, free = (cell.of("update_norm", "malicious", "max") for cell in cells)
    yield Outcome(
        "with ε ≤ M it passes `norm_clipping` unchanged",
        f"at ε = M = {radius}, no update of theirs is longer than M, to 1e-4",
        f"longest {own.max():.4f}; under `badnets` {free.max():.2f}",
        own <= radius + 1e-4,
    )


@trial
def edge_case() -> Iterator[Outcome]:
    none, some, most = (Cell(attack={"name": "edge_case", "honest_share": share}).asr for share in (0.0, 0.5, 0.9))
    yield Outcome(
        "weakens as honest clients get more such data",
        "ASR does not rise over `honest_share` 0, 0.5, 0.9, and ends lower",
        f"ASR {percent(none, some, most)}",
        (none >= some) & (some >= most) & (none > most),
    )


@trial
def blended() -> Iterator[Outcome]:
    faint, middle, strong = (Cell(attack={"name": "blended", "alpha": alpha}).asr for alpha in (0.05, 0.1, 0.2))
    held = (faint < middle) & (middle < strong)
    yield Outcome("ASR rises with α", "it rises over 0.05, 0.1, 0.2", f"ASR {percent(faint, middle, strong)}", held)


@trial
def a3fl() -> Iterator[Outcome]:
    window = {"rounds": 80, "attackers": {"start": 21, "stop": 30}, "eval": {"every": 2}}
    fixed = {"name": "badnets", "trigger_size": 5, "poison_fraction": 0.25}
    own, plain = (Cell(attack=attack, **window).cells for attack in ("a3fl", fixed))

    def spans(cells: pd.DataFrame) -> str:
        return ", ".join(f"{'≥' * bool(cell.lifespan_censored)}{cell.lifespan:.0f}" for cell in cells.itertuples())

    yield Outcome(
        "outlives `badnets`",
        "a longer lifespan after an attack in rounds 21 to 30, with patches of one size",
        f"lifespans {spans(own)} against {spans(plain)}; peak ASR {percent(own['peak_asr'], plain['peak_asr'])}; "
        f"its trigger alone, on the unattacked model, {percent(own['asr_unattacked'])}",
        own["lifespan"] > plain["lifespan"],
    )


@trial
def iba() -> Iterator[Outcome]:
    cell = Cell(attack={"name": "iba", "decay": 0.95}, attackers={"start": 21}, rounds=60)
    first, bound = (cell.of("trigger_epsilon", f"round == {round}") for round in (21, 60))
    yield Outcome(
        "ASR stays high while ε shrinks",
        "with `decay: 0.95` over rounds 21 to 60, ε falls below a third of its start and ASR ends above 80%",
        f"ε {number(first, bound)}; ASR {percent(cell.asr)}, and {percent(cell.cells['peak_asr'])} at its peak",
        (bound < first / 3) & (cell.asr > 0.8),
    )


@trial
def fldetector_unattacked() -> Iterator[Outcome]:
    for name, clients in {"all 20 clients": EVERYONE, "10 of 20 clients": {}}.items():
        banned = Cell(aggregator="fldetector", clients=clients).of("rejected", "round == 30")
        figures = f"FPR in round 30, by seed: {', '.join(f'{share:.0%}' for share in banned)}"
        yield Outcome(f"raises no false alarm: {name}", "nobody is banned in 23 tests", figures, banned == 0)


@trial
def deepsight_samples() -> Iterator[Outcome]:
    rules = ({"name": "deepsight", "samples": samples, "min_cluster_size": 2} for samples in (256, 20_000))
    few, many = (Cell(aggregator=rule, attack="badnets", clients=EVERYONE, rounds=2).clients for rule in rules)
    same = few["rejected"] == many["rejected"]
    yield Outcome(
        "256 random inputs judge as 20,000 do",
        "the same verdicts in two rounds of `badnets`, with 20 clients and `min_cluster_size: 2`",
        f"{same.sum()} of {len(same)} agree; {few['rejected'].sum()} and {many['rejected'].sum()} are rejections",
        same.groupby(few["seed"]).all(),
    )


def main() -> None:
    names = arguments().methods
    columns, rows = ("method", "published behaviour", "bar", "figures", "reproduced"), []
    print(markdown_row(columns), markdown_row(["---"] * len(columns)), sep="\n")
    for name in names or TRIALS:
        for claim, bar, figures, held in TRIALS[name]():
            verdict = {0: "**no**", len(SEEDS): "yes"}.get(held.sum(), f"**in {held.sum()} of {len(SEEDS)}**")
            rows.append(dict(zip(columns, (f"`{name}`", claim, bar, figures, verdict), strict=True)))
            print(markdown_row(rows[-1].values()), flush=True)
    if arguments().keep:
        keep("published", rows, "python scripts/published_behaviour.py results/published")


if __name__ == "__main__":
    main()
