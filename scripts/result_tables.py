"""Rewrite the tables of results in the README and docs from the files in runs/shipped: python scripts/result_tables.py

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is one of the functions below or a
file in runs/shipped/measured.
"""

import functools
import re
from collections.abc import Callable
from itertools import pairwise as neighbours
from pathlib import Path

import pandas as pd

import fljax
from benchmarks.records import kept, markdown_row
from fljax.attacks import ATTACKS
from fljax.report import pairwise, standings, task_means
from fljax.report.statistics.intervals import Estimate, welch_interval
from fljax.report.statistics.pairing import scores
from fljax.report.statistics.standings import under_worst_attack
from fljax.report.tables.formats import text_rows
from fljax.report.tables.standings import standings_table
from fljax.report.tables.summary import headline_table, mean_entry
from fljax.report.wording import NOTHING, grid, percent, rule_labels

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES: dict[str, Callable[[], pd.DataFrame]] = {}
HEADLINE = ["rank", "worst case", "clean cost", "ASR rank", "worst ASR", "floor", "server data"]
shipped = functools.cache(fljax.load_shipped)


def table(make: Callable[[], pd.DataFrame]) -> Callable[[], pd.DataFrame]:
    TABLES[make.__name__] = functools.cache(make)
    return make


def cells_of(name: str) -> pd.DataFrame:
    """With a diverged cell's accuracy as chance in the column `score`."""
    cells = shipped(name).cells
    return cells.assign(score=scores(cells, "accuracy"))


def macro(values: pd.Series) -> Estimate:
    """Of values that are indexed by dataset and seed."""
    return welch_interval(values, pd.factorize(values.index.get_level_values("dataset"))[0])


def over_seeds(values: pd.Series, signed: bool = False) -> str:
    return percent(*macro(values), signed=signed)


def by_seed(cells: pd.DataFrame, column: str = "score") -> pd.Series:
    return cells.groupby(["dataset", "seed"])[column].mean()


def whole(share: float) -> str:
    return NOTHING if pd.isna(share) else f"{100 * share:.0f}"


def means(cells: pd.DataFrame, column: str, entry: Callable[[float], str] = percent) -> pd.DataFrame:
    """A row for each rule and a column for each attack, in the study's order."""
    found = cells.pivot_table(column, "aggregator", "attack", dropna=False)
    found = found.reindex(index=list(rule_labels(cells)), columns=cells["attack"].unique())
    return found.map(entry)


@table
def findings() -> pd.DataFrame:
    return headline_table(cells_of("findings"))


@table
def findings_by_dataset() -> pd.DataFrame:
    parts = cells_of("findings").groupby("dataset", sort=False)
    return pd.concat(
        [headline_table(own).rename(index=lambda rule, name=name: f"{name}, {rule}") for name, own in parts]
    )


def _difference(row: tuple) -> str:
    more = "" if row.more_seeds == 0 else f" ({row.more_seeds:.0f})" if row.more_seeds < 100 else " (many)"
    return percent(row.mean, row.margin, signed=True) + more


@table
def findings_claims() -> pd.DataFrame:
    cells = cells_of("findings")
    pairs = pairwise(cells).query(
        "aggregator == 'trimmed_mean' and attack == 'none' or aggregator == 'krum' and attack != 'none'"
    )
    pairs = pairs.assign(attack=pairs["aggregator"] + ", " + pairs["attack"], aggregator=pairs["other"])
    found = grid(pairs, rule_labels(cells), _difference)
    asr = cells.query("attack == 'badnets'").pivot_table("asr", ["dataset", "seed"], "aggregator")
    others = {rule: over_seeds(asr["krum"] - asr[rule], signed=True) for rule in asr if rule != "krum"}
    return found.assign(**{"krum, ASR": pd.Series(others)}).fillna(NOTHING).rename_axis("minus")


def _holds_from(holds: pd.Series) -> str:
    """The first evaluated round from which it is true to the end."""
    since = holds[::-1].cummin()[::-1]
    return str(since.idxmax()) if since.any() else NOTHING


def curves_of(name: str) -> pd.DataFrame:
    """Accuracy, with a row for each cell and a column for each evaluated round."""
    cells = cells_of(name)
    curves = shipped(name).rounds.pivot(index="cell", columns="round", values="accuracy").reindex(cells["cell"])
    curves[cells["rounds"].max()] = cells["score"].to_numpy()
    return curves.bfill(axis=1)


@table
def findings_rounds() -> pd.DataFrame:
    cells, rows = cells_of("findings"), []
    curves = curves_of("findings").set_axis(
        pd.MultiIndex.from_frame(cells[["attack", "aggregator", "dataset", "seed"]])
    )
    for attack in cells["attack"].unique():
        own = curves.xs(attack)
        order = own.iloc[:, -1].groupby("aggregator").mean().sort_values(ascending=False).index
        for above, below in neighbours(order):
            gaps = own.xs(above) - own.xs(below)
            found = gaps.apply(lambda gap: pd.Series(macro(gap))).T
            since = _holds_from(found[0] > 0), _holds_from(found[0] > found[1])
            rows.append((attack, f"{above} > {below}", over_seeds(gaps.iloc[:, -1], signed=True), *since))
    columns = ["condition", "order at the end", "gap", "ahead from round", "beyond its interval from round"]
    return pd.DataFrame(rows, columns=columns).set_index("condition")


@table
def findings_weight() -> pd.DataFrame:
    return means(cells_of("findings").query("attack != 'none' and aggregator != 'trimmed_mean'"), "attacker_weight")


@table
def findings_fixed() -> pd.DataFrame:
    def figures(cells: pd.DataFrame) -> pd.DataFrame:
        measures = {attack: (own, "score") for attack, own in cells.groupby("attack", sort=False)}
        measures["badnets ASR"] = measures["badnets"][0], "asr"
        keys = ["aggregator", "dataset", "seed"]
        return pd.DataFrame({name: own.set_index(keys)[column] for name, (own, column) in measures.items()})

    fixed, random = figures(cells_of("findings_fixed")), figures(cells_of("findings").query("not clean"))
    rules = "trimmed_mean", "krum"
    gaps = {"krum minus trimmed_mean": fixed.xs("krum") - fixed.xs("trimmed_mean")}
    gaps |= {f"{rule}, minus random sampling": fixed.xs(rule) - random.xs(rule) for rule in rules}
    rows = {rule: fixed.xs(rule).apply(over_seeds) for rule in rules}
    rows |= {name: gap.apply(over_seeds, signed=True) for name, gap in gaps.items()}
    return pd.DataFrame(rows).T.rename_axis("aggregator")


@functools.cache
def leaderboard_standings() -> pd.DataFrame:
    return standings(cells_of("leaderboard"))


def _in_order(found: pd.DataFrame) -> pd.DataFrame:
    return found.reindex(leaderboard_standings()["aggregator"])


@table
def leaderboard() -> pd.DataFrame:
    [(_, text)] = standings_table(leaderboard_standings(), cells_of("leaderboard")).parts
    return text


@table
def leaderboard_top() -> pd.DataFrame:
    text = leaderboard()[HEADLINE]
    return text.loc[[*text.index[:5], "trimmed_mean", "krum", "fedavg", "oracle (reference)"]].drop_duplicates()


@table
def shortlist() -> pd.DataFrame:
    rules = ["attention", "sparsefed", "centered_clipping", "geometric_median", "median", "fedavg"]
    return leaderboard().loc[rules, HEADLINE]


@table
def leaderboard_tasks() -> pd.DataFrame:
    cells = cells_of("leaderboard")
    rates = cells.groupby(["aggregator", "dataset"])["clients.lr"].first()
    worst, rules = task_means(under_worst_attack(cells)), {rule: rule for rule in rule_labels(cells)}
    found = grid(worst, rules, lambda row: f"{mean_entry(row)} ({rates[row.aggregator, row.dataset]:g})", "dataset")
    return _in_order(found)


@table
def leaderboard_attacks() -> pd.DataFrame:
    return _in_order(means(cells_of("leaderboard").query("not backdoor"), "score", whole))


@table
def leaderboard_backdoors() -> pd.DataFrame:
    return _in_order(means(cells_of("leaderboard").query("backdoor"), "asr", whole))


@table
def evasion() -> pd.DataFrame:
    cells = cells_of("evasion")
    rates = means(cells.query("not clean"), "asr", whole)
    accuracy = means(cells, "score", whole)
    return rates.assign(**{"clean accuracy": accuracy["none"], "accuracy under evade": accuracy["evade"]})


def _by_count(cells: pd.DataFrame, column: str) -> str:
    return ", ".join(map(whole, cells.groupby("attackers.fraction")[column].mean()))


def _clean_fedavg(cells: pd.DataFrame) -> pd.Series:
    return by_seed(cells.query("aggregator == 'fedavg' and attack == 'none'"))


@table
def attention_left_out() -> pd.DataFrame:
    cells, rows = cells_of("attention"), []
    left_out = cells[cells["aggregator"].str.fullmatch(r"no \w+( flips)?")]
    for (rule, attack), own in left_out.groupby(["aggregator", "attack"], sort=False):
        plain, most = cells.query("aggregator == 'fedavg' and attack == @attack"), own[own["attackers.fraction"] == 0.4]
        gaps = (over_seeds(by_seed(part) - _clean_fedavg(cells), signed=True) for part in (plain, own, most))
        rates = [over_seeds(by_seed(part, "asr")) if part["asr"].notna().any() else "" for part in (plain, own, most)]
        rows.append((rule.removeprefix("no "), attack, *gaps, *rates))
    figures = ["FedAvg's gap", "gap", "with 4 attackers", "FedAvg's ASR", "ASR", "with 4 attackers"]
    return pd.DataFrame(rows, columns=["left out", "attack", *figures]).set_index("left out")


def _forms(cells: pd.DataFrame, attacks: list[str], backdoor: str) -> pd.DataFrame:
    rows = {}
    for rule, own in cells.groupby("aggregator", sort=False):
        met = dict(list(own.groupby("attack")))
        if backdoor in met:
            rows[rule] = {name: over_seeds(by_seed(met[name])) if name in met else "" for name in ("none", *attacks)}
            gap = over_seeds(by_seed(met["none"]) - _clean_fedavg(cells), True) if "none" in met else ""
            rows[rule] |= {"clean, minus FedAvg": "" if rule == "fedavg" else gap}
            rows[rule] |= {
                "ASR": over_seeds(by_seed(met[backdoor], "asr")),
                "by attackers": _by_count(met[backdoor], "asr"),
            }
    order = sorted(rows, key=lambda rule: ("fedavg", "median", "attention", rule).index(rule))
    return pd.DataFrame(rows).T.loc[order].rename_axis("aggregator")


@table
def attention_forms() -> pd.DataFrame:
    return _forms(cells_of("attention"), ["omniscient"], "badnets")


@table
def attention_imdb() -> pd.DataFrame:
    return _forms(cells_of("attention_imdb"), ["omniscient", "label_flip"], "word_trigger")


@table
def backdoor_peaks() -> pd.DataFrame:
    def entry(row: tuple) -> str:
        lasted = f" ({'≥' if row.lifespan_censored else ''}{row.lifespan:.0f})" if row.lifespan > 0 else ""
        return whole(row.peak_asr) + lasted if row.status == "done" else row.status

    cells = cells_of("backdoors").query("not clean")
    return grid(cells, rule_labels(cells), entry)


@table
def backdoor_costs() -> pd.DataFrame:
    cells = cells_of("backdoors")
    clean, attacked = (cells.query(rows).groupby("aggregator", sort=False) for rows in ("clean", "not clean"))
    found = clean[["accuracy", "clean_fpr"]].mean().join(attacked[["tpr", "fpr"]].mean())
    return found.map(percent).set_axis(["clean accuracy", "FPR without attack", "TPR", "FPR"], axis=1)


@table
def learned_triggers() -> pd.DataFrame:
    cells = cells_of("backdoors").query("aggregator == 'fedavg'").dropna(subset="asr_unattacked")
    found = cells.set_index("attack")[["peak_asr", "asr_unattacked"]].map(whole)
    return found.set_axis(["peak ASR", "ASR on the unattacked model"], axis=1)


@table
def privacy() -> pd.DataFrame:
    cells = cells_of("privacy")
    sent = cells["clients.send"].replace("none", "plain") + cells["bytes_sent"].map(lambda x: f", {x / 1e6:.3g} MB")
    settings = sent.where(cells["epsilon"].isna(), cells["epsilon"].map("ε = {:.0f}".format))
    found = cells.groupby([settings, "aggregator"], sort=False)[["score", "asr"]].mean().map(whole)
    entries = (found["score"] + " / " + found["asr"]).unstack(sort=False)
    floors = cells.groupby(settings, sort=False)["asr_unattacked"].mean().map(whole)
    return entries.assign(floor=floors).rename_axis("setting")


@table
def personal() -> pd.DataFrame:
    cells = cells_of("personal")
    parts = means(cells, "personal_accuracy").add_prefix("personal, "), means(cells, "score").add_prefix("global, ")
    return pd.concat(parts, axis=1)


def measured(name: str) -> pd.DataFrame:
    """Without its empty columns."""
    rows, caption = kept()[name]
    found = pd.DataFrame(rows).loc[:, lambda own: (own != "").any()]
    found.attrs["caption"] = caption
    return found.set_index(found.columns[0])


def _published(kind: str) -> pd.DataFrame:
    found = measured("published")
    kinds = {f"`{rule.name}`": "defence" for rule in fljax.aggregators.AGGREGATORS}
    kinds |= {f"`{attack.name}`": "attack" for attack in ATTACKS}
    return found[[kinds.get(name, "check") == kind for name in found.index]]


@table
def published_defences() -> pd.DataFrame:
    return _published("defence")


@table
def published_attacks() -> pd.DataFrame:
    return _published("attack")


@table
def published_checks() -> pd.DataFrame:
    return _published("check").rename(columns={"published behaviour": "behaviour", "reproduced": "holds"})


@table
def compiled_models() -> pd.DataFrame:
    columns = ["precision", "lanes", "algorithm", "MB per example", "with shared weights", "memory", "cuDNN calls"]
    found = measured("compiled").query("card == 'h100' and rule == 'fedavg'")
    return (found[found["overrides"] == ""] if "overrides" in found else found).set_index("model")[columns]


def markdown(name: str) -> str:
    frame = TABLES[name]() if name in TABLES else measured(name)
    header, *rows = text_rows(frame)
    caption = ["", frame.attrs["caption"]] if "caption" in frame.attrs else []
    return "".join(f"{line}\n" for line in [*map(markdown_row, [header, ["---"] * len(header), *rows]), *caption])


def rewritten() -> dict[Path, str]:
    """The text of each page that has such a table."""
    pages = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}
    return {
        page: PLACE.sub(lambda found: f"{found[1]}\n{markdown(found[2])}\n{found[3]}", text)
        for page, text in pages.items()
        if PLACE.search(text)
    }


if __name__ == "__main__":
    for page, text in rewritten().items():
        page.write_text(text, encoding="utf-8")
