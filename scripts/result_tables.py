"""Print the tables of one of the docs' result pages: python scripts/result_tables.py PAGE DIR"""

import sys
from collections.abc import Iterator

import pandas as pd

import fljax
from fljax.report import macro_means, mean_ranks, pairwise, worst_case

CHANCE = 0.1
"""A diverged cell's accuracy. These studies have ten classes."""


def markdown(table: pd.DataFrame) -> str:
    table = table.map(lambda x: "" if pd.isna(x) else f"{100 * x:.1f}" if isinstance(x, float) else x).reset_index()
    lines = [map(str, table.columns), ["---"] * table.shape[1], *(map(str, row) for row in table.to_numpy())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def pivot(rows: pd.DataFrame, value: str, how: str = "mean", columns: str = "attack") -> pd.DataFrame:
    return rows.pivot_table(value, "aggregator", columns, how, sort=False)


def with_interval(means: pd.DataFrame) -> pd.Series:
    return means.apply(lambda row: f"{100 * row['mean']:.1f} ± {100 * row['margin']:.1f}", axis=1)


def findings(results: fljax.Results) -> Iterator[tuple[str, pd.DataFrame]]:
    ranks = []
    for sampling, cells in results.cells.assign(num_classes=10).groupby("attackers.sampling", sort=False):
        means = macro_means(cells)
        table = pivot(means.assign(text=with_interval(means)), "text", "first")
        yield f"accuracy, {sampling}", table.assign(ASR=pivot(cells, "asr")["badnets"])
        differences = pairwise(cells).query("aggregator in ['trimmed_mean', 'krum']")
        for rule, own in differences.groupby("aggregator"):
            own = own.assign(text=with_interval(own), aggregator=own["other"])
            yield f"{rule} minus each rule, {sampling}", pivot(own, "text", "first")
        ranks.append(pivot(mean_ranks(cells), "rank").map("{:.1f}".format))
        rounds = results.rounds[results.rounds["attackers.sampling"] == sampling]
        yield f"attackers' weight, {sampling}", pivot(rounds, "attacker_weight").drop(columns="none")
        yield f"diverged, {sampling}", pivot(cells.assign(n=cells["status"] == "diverged"), "n", "sum")
    yield "mean rank, random → fixed", ranks[0] + " → " + ranks[1]


def attention(results: fljax.Results) -> Iterator[tuple[str, pd.DataFrame]]:
    cells = results.cells.query("status != 'incomplete'").fillna({"accuracy": CHANCE})
    yield "over attackers and seeds", pivot(cells, "accuracy").assign(ASR=pivot(cells, "asr")["badnets"])
    yield "ASR by attackers", pivot(cells.query("attack == 'badnets'"), "asr", columns="attackers.fraction")
    yield "omniscient", pivot(cells.query("attack == 'omniscient'"), "accuracy", columns="attackers.fraction")
    yield "attackers' weight", pivot(results.rounds, "attacker_weight")


def leaderboard(results: fljax.Results) -> Iterator[tuple[str, pd.DataFrame]]:
    table = pivot(results.cells.fillna({"accuracy": CHANCE}), "accuracy")
    worst = worst_case(results.cells.assign(num_classes=10)).set_index("aggregator")
    yield "accuracy", pd.concat([with_interval(worst).rename("worst"), table], axis=1)
    yield "diverged", pivot(results.cells.assign(n=results.cells["status"] == "diverged"), "n", "sum")
    fixed = table.drop(index="oracle", columns=["none", "adaptive"])
    gap = table["adaptive"][fixed.index] - fixed.min(axis=1)
    columns = {"best fixed attack": fixed.idxmin(axis=1), "its accuracy": fixed.min(axis=1), "adaptive − it": gap}
    yield f"adaptive is within 1 point or stronger for {sum(gap <= 0.01)} of {len(gap)}", pd.DataFrame(columns)


def backdoors(results: fljax.Results) -> Iterator[tuple[str, pd.DataFrame]]:
    cells = results.cells
    clean, attacked = cells.query("attack == 'none'"), cells.query("attack != 'none'")
    peak = (100 * attacked["peak_asr"]).map("{:.0f}".format)
    lifespan = attacked["lifespan"].map("{:.0f}".format)
    lifespan = lifespan.mask(attacked["lifespan_censored"].fillna(False), "≥" + lifespan)
    text = peak.mask(attacked["lifespan"] > 0, peak + " (" + lifespan + ")").where(
        attacked["status"] == "done", attacked["status"]
    )
    yield "peak ASR (lifespan)", pivot(attacked.assign(text=text), "text", "/".join)
    costs = clean.groupby("aggregator", sort=False)[["accuracy", "clean_fpr"]].mean()
    yield "cost and detection", costs.join(attacked.groupby("aggregator", sort=False)[["tpr", "fpr"]].mean())
    yield "on the unattacked model", pivot(attacked, "asr_unattacked")


if __name__ == "__main__":
    tables = {make.__name__: make for make in (findings, attention, leaderboard, backdoors)}[sys.argv[1]]
    for caption, table in tables(fljax.load(sys.argv[2])):
        print(f"{caption}\n\n{markdown(table)}\n")
