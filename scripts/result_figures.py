"""Draw the figures of the README and docs from the files in runs/shipped: python scripts/result_figures.py"""

from itertools import product

import pandas as pd
from matplotlib.figure import Figure
from result_tables import ROOT, cells_of, curves_of, leaderboard_standings

from fljax.report.figures.curves import by_round
from fljax.report.figures.drawing import AXIS_LABELS, add_legend, house_style, line_panels, panels, rule_styles
from fljax.report.statistics.intervals import welch_interval

NAMED_BELOW = 85
"""Most rules crowd above this ASR, where their names would not fit."""
NO_PRIVACY = 80
"""Where cells without privacy stand on the axis of ε."""


def learning() -> Figure | None:
    cells = cells_of("findings")
    return by_round(cells, "mean of 2 tasks", {"accuracy": curves_of("findings")}, rule_styles(cells), ("accuracy",))


def accuracy_and_asr() -> Figure:
    """A line for each rule, from the ASR of the plain triggers to that of the worst backdoor."""
    rules = leaderboard_standings().dropna(subset="rank").set_index("aggregator")
    plain = cells_of("leaderboard").query("backdoor and not attack.str.endswith('evade')")
    plain = plain.assign(asr=plain["asr"].fillna(1)).groupby("aggregator")["asr"].mean()[rules.index]
    accuracy, plain, worst = 100 * rules["mean"], 100 * plain, 100 * rules["worst_asr"]
    figure, (axes,) = panels([""], "", size=(7.5, 4.2))
    axes.vlines(accuracy, plain, worst, color="#bbbbbb", lw=0.8)
    axes.plot(accuracy, plain, "o", color="#0072B2", markerfacecolor="white", label="plain trigger")
    axes.plot(accuracy, worst, "^", color="#D55E00", label="worst backdoor")
    axes.axhline(100 * rules["worst_asr_floor"].median(), color="grey", linestyle=":", lw=1, label="floor")
    for rule in rules.index[plain < NAMED_BELOW]:
        crowded_on_the_right = ((accuracy - accuracy[rule]).between(0.01, 3) & ((plain - plain[rule]).abs() < 3)).any()
        offset, side = ((-5, -3), "right") if crowded_on_the_right else ((0, -10), "center")
        axes.annotate(rule, (accuracy[rule], plain[rule]), offset, textcoords="offset points", ha=side, size=8)
    axes.set(xlabel="accuracy under the worst attack (%)", ylabel="ASR (%)", ylim=(-2, 103))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def breakdown() -> Figure:
    cells = cells_of("breakdown")
    cells = cells.assign(share=100 * cells["attackers.count"] / 22)

    def line(rule: str) -> pd.DataFrame:
        by_share = cells[cells["aggregator"] == rule].groupby("share")["score"]
        estimates = {share: welch_interval(seeds, [0] * len(seeds)) for share, seeds in by_share}
        return pd.DataFrame(estimates, ["mean", "margin"]).T

    rules = [rule for rule in leaderboard_standings()["aggregator"] if rule in set(cells["aggregator"])]
    groups = {"ranks 1 to 5": rules[:5], "ranks 6 to 10": rules[5:10], "classics": rules[10:]}
    curves = {(title, "accuracy"): {rule: line(rule) for rule in members} for title, members in groups.items()}
    figure, all_axes = line_panels(curves, cells, "", "attackers (% of the clients)", rule_styles(cells), bands=False)
    figure.legends.clear()
    for axes in all_axes:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), frameon=False, fontsize=8)
    figure.set_figheight(4.4)
    return figure


def privacy() -> Figure:
    cells = cells_of("privacy")
    private, styles = cells["epsilon"].notna(), rule_styles(cells)
    plain = cells[~private & cells["clients.send"].eq("none")]
    sweeps = {
        "ε, at the level of examples": pd.concat([cells[private], plain]).assign(x=lambda own: own["epsilon"].round()),
        "megabytes sent by all clients": cells[~private].assign(x=lambda own: own["bytes_sent"] / 1e6),
    }
    figure, all_axes = panels([""] * 4, "", size=(3.6, 2.4))
    for axes, (metric, (label, own)) in zip(all_axes, product(("accuracy", "asr"), sweeps.items()), strict=True):
        means = 100 * own.fillna({"x": NO_PRIVACY}).pivot_table(metric, "x", "aggregator")
        for rule in means:
            axes.semilogx(means[rule], **styles[rule])
        axes.set_xticks(means.index, ["none" if x == NO_PRIVACY else f"{x:.3g}" for x in means.index])
        axes.set(xlabel=label, ylabel=AXIS_LABELS[metric], ylim=(-2, 102))
        axes.minorticks_off()
        axes.grid()
    add_legend(figure, styles, set(styles))
    return figure


if __name__ == "__main__":
    with house_style():
        for draw in (learning, accuracy_and_asr, breakdown, privacy):
            draw().savefig(ROOT / "docs" / f"{draw.__name__}.png", dpi=110)
