"""Training one more rule under a shipped study's settings, and ranking it among that study's."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fljax.aggregators.base import Aggregator
from fljax.errors import InputError
from fljax.files import write_atomically
from fljax.report.statistics.standings import standings
from fljax.report.tables.formats import Table, as_files
from fljax.report.tables.standings import standings_table
from fljax.report.tables.tuning import tuning_notes
from fljax.runner.runner import run_study
from fljax.shipped.summaries import Shipped, conditions, load_shipped, summarised
from fljax.study import yaml_file
from fljax.study.checks import check_study
from fljax.study.flat import RESULT, TRIAL, compact
from fljax.study.matrix.expansion import Matrix
from fljax.study.matrix.paths import owner
from fljax.study.plugins import load_plugin
from fljax.study.study import Study, bundled_studies, load_study
from fljax.study.validation import unquoted

_RUN = ["dataset", "model", "attack", "seed"]
_CAUSES = {
    "dataset": "The data, or the way it is read, is not that of the shipped cells",
    "engine": "This release of fljax trains differently",
    "jax": "Restore JAX's own settings",
}


def _entries(rule: object, settings: Mapping[str, object]) -> dict[str, object]:
    """The overrides that make the rule the study's only one. A file stands for the rules that it defines."""
    if {"aggregator", "matrix.aggregator"} & settings.keys():
        raise InputError("aggregator: the rule to place is the first argument. For several, give a list.")
    if not (isinstance(rule, str | os.PathLike) and os.fspath(rule).endswith(".py")):
        return {**settings, "aggregator": rule if isinstance(rule, list) else [rule]}
    path = Path(rule).expanduser().resolve()
    names = [component.name for component in load_plugin(path).components if isinstance(component, Aggregator)]
    if not names:
        raise InputError(f"{rule} defines no rule. Decorate a function with @fljax.aggregator.")
    others = settings.get("plugins") or []
    return {**settings, "aggregator": names, "plugins": [path, *(others if isinstance(others, list) else [others])]}


def require_same_settings(study: Study, shipped: Shipped) -> None:
    """Refuse a study with a cell that differs from the shipped ones in more than its rule."""
    start = f"these cells cannot be compared with the shipped '{shipped.name}'"
    if extra := [axis for axis in study.axes if axis not in shipped.provenance["axes"]]:
        raise InputError(f"{start}, which has no axis {extra[0]}. Give a rule an entry for each value of an option.")
    known = shipped.provenance["settings"]
    runs = set(shipped.cells[_RUN].itertuples(index=False, name=None))
    for cell in study.cells:
        own = conditions(cell.hashed)
        for key in (*own, *known):
            if own.get(key, "") not in known.get(key, [""]):
                here, there = own.get(key, "the default"), " or ".join(v or "the default" for v in known.get(key, [""]))
                values = "" if "{" in here + there else f": it is {here} here, and {there} there"
                advice = _CAUSES.get(key.partition(".")[0], "Leave it as the study has it")
                raise InputError(f"{start}, since {key} differs{values}. {advice}. `fljax run` trains every rule.")
        if cell.role != TRIAL and tuple(cell.labels[key] for key in _RUN) not in runs:
            raise InputError(f"{start}, which has no cell like {cell}. Leave its tasks, attacks and seeds as they are.")


def require_same_tuning(study: Study, shipped: Shipped) -> None:
    """Refuse a study whose rules do not choose among the shipped rules' candidates, by the same trials."""
    matrix = Matrix.read(yaml_file.read(bundled_studies()[shipped.name]))

    def refusal(key: str, how: str) -> InputError:
        return InputError(
            f"these cells cannot be compared with the shipped '{shipped.name}', since the tuning of {key} differs: "
            f"{how}. Leave it as the study has it. `fljax run` trains every rule."
        )

    for key in matrix.tuning | study.tuning:
        here, there = (sorted(compact(unquoted(x)) for x in own.get(key, [])) for own in (study.tuning, matrix.tuning))
        if here != there:
            raise refusal(
                key, f"it tries {', '.join(here) or 'nothing'} here, and {', '.join(there) or 'nothing'} there"
            )
    tried: dict[tuple[str, ...], set[tuple[object, ...]]] = {}
    for cell in study.cells if matrix.tuned else ():
        rule, *task = (cell.labels[key] for key in ("aggregator", "dataset", "model"))
        for key in (key for key in matrix.tuned if key not in cell.tuned and owner(key) != "aggregator"):
            raise refusal(key, f"{rule} sets it, and the other rules had it chosen for them")
        trials = tried.setdefault((rule, *task), set())
        trials |= {(cell.labels["attack"], cell.labels["seed"], str(cell.tuned))} if cell.role != RESULT else set()
    for (rule, dataset, model), trials in tried.items():
        theirs = shipped.trials[(shipped.trials["dataset"] == dataset) & (shipped.trials["model"] == model)]
        runs = len(theirs[["attack", "seed"]].drop_duplicates())
        if len(trials) < runs * max(len({candidate for *_, candidate in trials}), 1):
            raise refusal(", ".join(matrix.tuned), f"some trials of {rule} on {dataset} are left out")


def _one_facet(cells: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """With each value of the other axes, which all describe the attackers, as an attack of its own."""
    for axis in axes:
        named = cells["attack"] + f", {axis} " + cells[axis].astype(str)
        cells = cells.assign(attack=named.mask(cells["clean"].astype(bool), cells["attack"]))
    return cells


def placed(
    rule: object, on: str, out: str | os.PathLike[str] | None, settings: Mapping[str, object]
) -> tuple[Table, Path, int]:
    """The table of `place`, the folder that it was written to, and how many of the rule's cells failed."""
    shipped = load_shipped(on)
    study = load_study(bundled_studies()[on], _entries(rule, settings))
    require_same_tuning(study, shipped)
    require_same_settings(study, shipped)
    attacks = {cell.labels["attack"] for cell in study.cells if cell.role != TRIAL}
    if attacks.isdisjoint(shipped.cells.query("not clean")["attack"]):
        raise InputError("attack: rules are ranked by their worst case, so keep at least one attack.")
    check_study(study, load=True, rehearse_users=True)  # last, since it takes longest
    results, cells, failed = run_study(study, out or Path("results", f"placed_on_{on}"))
    axes = shipped.provenance["axes"]
    own = _one_facet(summarised(results).query("cell in @names", local_dict={"names": [c.id for c in cells]}), axes)
    own = own.assign(aggregator=own["aggregator"] + " (yours)", source="this run")
    theirs = _one_facet(shipped.cells, axes).merge(own[_RUN].drop_duplicates()).assign(source="shipped")
    both = pd.concat([theirs, own], ignore_index=True)
    made = f"Shipped rows were made by {'; '.join(shipped.provenance['environments'])}."
    table = standings_table(standings(both), both, [made, *tuning_notes(results.data(rounds=False), {})])
    for name, text in as_files(table).items():
        write_atomically(results.path / name, text)
    return table, results.path, len(failed)


def place(
    rule: object, on: str = "leaderboard", out: str | os.PathLike[str] | None = None, **settings: object
) -> pd.DataFrame:
    """Train a rule's own cells of a shipped study, and rank it among that study's rules.

    Args:
        rule: What a study takes as an `aggregator`, a list of those, or a Python file of rules.
        on: The study.
        out: The result folder, which also gets the table's files; `results/placed_on_<study>` by default.
        **settings: Overrides, as for `fljax.run`. They may leave out tasks, attacks and seeds, for all rules alike.

    Returns:
        `fljax.report.standings`, with the column `source`: `shipped` or `this run`.

    Raises:
        InputError: Before anything trains, if a setting, the tuning, the data or the engine is not the shipped cells'.
    """
    return placed(rule, on, out, settings)[0].numbers
