"""A study's results as a few small files, with how they were made. The format is described in docs/results.md."""

import gzip
import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fljax.columns import CHOSEN, FIGURES, KEYS
from fljax.errors import Damaged, InputError, suggest
from fljax.files import runs_folder, sha256
from fljax.report.csv_text import to_csv, unguard
from fljax.results import store
from fljax.results.results import Results
from fljax.results.store import Document, Store
from fljax.results.verification import verify
from fljax.study.flat import Plain, flatten

FACTS = ["num_classes", "clean", "backdoor", "reference", "server_data"]
DIGITS = 4
_WHOLE = ("dataset", "model", "attack")


@dataclass(frozen=True)
class Shipped:
    """The results of a bundled study, as they come with fljax.

    Args:
        name: The study's.
        cells: A row per cell in the study's tables, as the functions of `fljax.report` take them. It has the columns of
            `fljax export` that hold anything, `num_classes`, `clean`, `backdoor`, `reference`, `server_data`, the
            cell's mean `attacker_weight`, and its `seconds`.
        trials: The other cells of a tuned study, with their `val_accuracy`.
        rounds: `cell`, `round`, `accuracy` and `asr` of each evaluation before the last.
        provenance: The study's `axes`; when it was `made`, and in which `environments`; and the `rules` and
            `settings` from which the cells' names were computed.
    """

    name: str
    cells: pd.DataFrame
    trials: pd.DataFrame
    rounds: pd.DataFrame
    provenance: Document


def conditions(hashed: Plain) -> dict[str, str]:
    """All that decides a cell's result but its rule, as text under dotted keys."""
    rest = flatten({key: value for key, value in hashed.items() if key not in (*_WHOLE, "aggregator")})
    rest.pop("server.root_steps", None)  # it follows from the rule
    whole = {key: hashed[key] for key in _WHOLE if key in hashed}
    return {key: json.dumps(value, sort_keys=True) for key, value in (whole | rest).items()}


def _record(results: Results, cell: str, name: str) -> Document:
    return store.read_record(Store(results.path).cell(cell).path / name) or {}


def summarised(results: Results) -> pd.DataFrame:
    """Every cell's row, in the columns of `Shipped.cells`."""

    def seconds(cell: str) -> float:
        attempts = _record(results, cell, store.PROVENANCE).get("attempts", [])
        return sum(attempt.get("seconds", float("nan")) / attempt["execution"]["cells"] for attempt in attempts)

    facts = results.data(rounds=False).facts[FACTS]
    weights = results.rounds.groupby("cell")["attacker_weight"].mean()[lambda own: own.index.isin(facts.index)]
    cells = results.cells.join(facts, on="cell").join(weights, on="cell")
    return cells.assign(seconds=cells["cell"].map(seconds))


def _provenance(results: Results) -> Document:
    configs = {cell: _record(results, cell, store.CONFIG)["hashed"] for cell in results.cells["cell"]}
    seen = list(map(conditions, configs.values()))
    ended = sorted(_record(results, cell, store.PROVENANCE)["attempts"][-1]["ended"] for cell in configs)
    return {
        "axes": results.axes,
        "made": [ended[0], ended[-1]],
        "environments": sorted({_record(results, cell, store.SUMMARY)["environment"] for cell in configs}),
        "rules": {row.aggregator: configs[row.cell]["aggregator"] for row in results.cells.itertuples()},
        "settings": {key: sorted({own.get(key, "") for own in seen}) for key in sorted(set().union(*seen))},
    }


def _joined(old: Document, new: Document) -> Document:
    """The provenance of a shipped study in which some rules are replaced."""
    if differing := [key for key in old["settings"] | new["settings"] if not _known(key, old, new)]:
        raise InputError(f"these cells cannot join the shipped ones, since {differing[0]} differs. Run every rule.")
    return old | {
        "made": [min(old["made"] + new["made"]), max(old["made"] + new["made"])],
        "environments": sorted({*old["environments"], *new["environments"]}),
        "rules": old["rules"] | new["rules"],
    }


def _known(key: str, old: Document, new: Document) -> bool:
    return set(new["settings"].get(key, [""])) <= set(old["settings"].get(key, [""]))


def ship(results: Results, folder: Path, keep_others: bool = False) -> None:
    """Write the files of a study that is finished and intact. With `keep_others`, only its own rules are replaced."""
    missing = results.cells.query("status not in ['done', 'diverged']")["cell"]
    if problems := verify(Store(results.path)).problems + [f"cell {cell} has no result" for cell in missing]:
        raise InputError(f"{results.path} cannot be shipped: {problems[0]}. Run the study again.")
    cells, rounds, record = summarised(results), results.rounds, _provenance(results)
    earlier = rounds["accuracy"].notna() & (rounds["round"] < rounds["cell"].map(cells.set_index("cell")["rounds"]))
    rounds = rounds.loc[earlier, ["cell", "round", "accuracy", "asr"]]
    if keep_others:
        old_cells, old_rounds, old = _read(folder, results.name)
        others, record = old_cells[~old_cells["aggregator"].isin(record["rules"])], _joined(old, record)
        places = {rule: place for place, rule in enumerate(record["rules"])}
        cells = pd.concat([others, cells]).sort_values("aggregator", key=lambda own: own.map(places), kind="stable")
        rounds = pd.concat([old_rounds[old_rounds["cell"].isin(others["cell"])], rounds])
    tables = {
        f"{results.name}.csv.gz": cells.drop(columns=[name for name in FIGURES if cells[name].isna().all()]),
        f"{results.name}.rounds.csv.gz": rounds,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        (folder / name).write_bytes(gzip.compress(to_csv(table.round(DIGITS)).encode(), mtime=0))
    files = {name: sha256(folder / name) for name in tables}
    store.write_record(folder / f"{results.name}.json", {**record, "files": files})


def _table(path: Path, digest: str) -> pd.DataFrame:
    if not path.exists() or sha256(path) != digest:
        raise Damaged(f"{path.name} is missing or was edited")
    labels = dict.fromkeys(KEYS[:-1], unguard)
    flags = dict.fromkeys(("lifespan_censored", *FACTS[1:]), "boolean")
    return pd.read_csv(path, converters=labels, dtype=flags, keep_default_na=False, na_values="")  # `nan` is an attack


def _read(folder: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame, Document]:
    """A study's cells, rounds and provenance."""
    if name not in (known := [path.stem for path in sorted(folder.glob("*.json"))]):
        raise InputError(f"no results of '{name}' come with fljax. {suggest(name, known)}")
    try:
        record = store.read_record(folder / f"{name}.json") or {}
        cells, rounds = (_table(folder / file, digest) for file, digest in record["files"].items())
    except Damaged as error:
        raise InputError(f"the shipped results in {folder} are damaged: {error}. Install fljax again.") from None
    return cells, rounds, record


def load_shipped(name: str) -> Shipped:
    """Open the results that come with a bundled study.

    Args:
        name: The study's, such as `leaderboard` or `findings`.
    """
    cells, rounds, record = _read(runs_folder() / "shipped", name)
    cells = cells.assign(**{figure: float("nan") for figure in FIGURES if figure not in cells})
    chosen = cells.pop(CHOSEN) if CHOSEN in cells else pd.Series(True, cells.index)
    return Shipped(name, cells[chosen].reset_index(drop=True), cells[~chosen].reset_index(drop=True), rounds, record)
