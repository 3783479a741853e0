"""Set the finished cells of the studies `published_*` beside their authors' figures, which are in percent."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import fljax
from benchmarks.records import KEEP_HELP, Row, keep, kept, markdown_row

BUCKETING = {
    "iid": {"fedavg": 93.5, "krum": 90.7, "median": 91.0, "geometric_median": 93.3, "centered_clipping": 93.4},
    "sorted": {
        **{"fedavg": 93.1, "krum": 38.1, "median": 68.7, "geometric_median": 79.5, "centered_clipping": 92.1},
        **{"fedavg(pre=bucketing)": 93.1, "median(pre=bucketing)": 79.3},
        **{"geometric_median(pre=bucketing)": 91.6, "centered_clipping(pre=bucketing)": 93.0},
    },
}
"""The mean last evaluation of three seeds, in outputs/exp2 of github.com/epfml/byzantine-robust-noniid-optimizer."""
BYZFL = {1.0: (98, 98, 98, 98), 0.33: (98, 97, 94, 91), 0.0: (87, 61, 26, 21)}
"""By gamma, for 1 to 4 attackers: the trimmed mean's heat map in the documentation of github.com/LPD-EPFL/byzfl."""
RLR = {"fedavg": 98, "rlr": 0}
"""The ASR in round 20, read from the plot in the repository of Ozdayi, Kantarcioglu and Gel."""

GOSSIP = {"fedavg": 93.6, "centered_clipping": 93.8, "geometric_median": 88.6, "trimmed_mean": 86.9}
"""Non-iid, in outputs/dumbbell/exp of github.com/epfml/byzantine-robust-decentralized-optimizer."""

Figure = tuple[str, float, float]
"""A cell, their figure, and our share."""


def bucketing(results: fljax.Results) -> Iterator[Figure]:
    ours = results.cells.query("status == 'done'").groupby(["partition", "aggregator"])["accuracy"].mean()
    for partition, theirs in BUCKETING.items():
        yield from ((f"{partition}, {r}", theirs[r], ours[partition, r]) for r in theirs if (partition, r) in ours)


def byzfl(results: fljax.Results) -> Iterator[Figure]:
    """As they do it: each attack at the round of best validation accuracy, and then the worst of the three."""
    done = results.rounds[results.rounds["cell"].isin(results.cells.query("status == 'done'")["cell"])]
    for (gamma, count), rounds in done.dropna(subset="accuracy").groupby(["partition.gamma", "attackers.count"]):
        curves = rounds.groupby(["attack", "round"])[["accuracy", "val_accuracy"]].mean()
        best = curves.loc[curves["val_accuracy"].groupby("attack").idxmax(), "accuracy"]
        if len(best) == 3:
            yield f"γ = {gamma:g}, f = {count:g}", BYZFL[gamma][int(count) - 1], best.min()


def rlr(results: fljax.Results) -> Iterator[Figure]:
    for rule, asr in results.cells.query("status == 'done' and rounds == 20").groupby("aggregator")["asr"]:
        yield f"ASR under {rule}", RLR[rule], asr.mean()


def gossip(results: fljax.Results) -> Iterator[Figure]:
    """As they do it: the accuracy of the nodes' mean model."""
    data = fljax.data.load_dataset("mnist")
    for cell in results.cells.query("status == 'done'").itertuples():
        right = results.model(cell.cell).predict(data.x_test) == data.y_test
        yield f"non-iid, {cell.aggregator}", GOSSIP[cell.aggregator], right.mean()


def rows(folder: Path) -> Iterator[Row]:
    for study in (bucketing, byzfl, gossip, rlr):
        if (path := folder / f"published_{study.__name__}").exists():
            for cell, theirs, ours in study(fljax.load(path)):
                figures = {"theirs": f"{theirs:g}", "ours": f"{100 * ours:.1f}", "gap": f"{100 * ours - theirs:+.1f}"}
                yield {"study": study.__name__, "cell": cell} | figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds the studies' result folders")
    parser.add_argument("--keep", action="store_true", help=KEEP_HELP)
    asked = parser.parse_args()
    found = list(rows(asked.folder))
    print(*(markdown_row(row.values()) for row in found), sep="\n")
    if asked.keep:
        # These studies take hours, so a folder that has some of their cells replaces those rows alone.
        earlier = kept().get("published_figures", ([], ""))[0]
        by_cell = {(row["study"], row["cell"]): row for row in earlier + found}
        by_study = sorted(by_cell.values(), key=lambda row: row["study"])
        keep("published_figures", by_study, "python scripts/published_figures.py results")
