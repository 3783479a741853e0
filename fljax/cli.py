"""The command line. Each command imports what it needs when it runs, so that `--help` answers at once."""

import collections
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import fljax
from fljax.errors import InputError, brief
from fljax.memory_limits import out_of_memory

if TYPE_CHECKING:
    from fljax.results.results import Results

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

StudyFile = Annotated[str, typer.Argument(help="A study file, or a bundled one's name, such as quickstart.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings by dotted path, such as clients.lr=0.1.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
Every = Annotated[bool, typer.Option("--all", help="Every cell in the folder, not only the study last run.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"fljax {fljax.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Compare federated aggregation rules under poisoning and backdoor attacks."""


def _overrides(pairs: Sequence[str] | None) -> dict[str, Any]:
    from fljax.study.yaml_file import parse

    overrides = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key or not value:
            raise InputError(f"'{pair}' is not KEY=VALUE. Write an override as in rounds=10 or 'seed=[1, 2]'.")
        if key in overrides:
            raise InputError(f"{key} is given twice. For several values, write '{key}=[A, B]'.")
        try:
            overrides[key] = parse(value)
        except InputError as error:
            raise InputError(f"{pair}: {error}") from None
    return overrides


def _show(header: Sequence[str], rows: Iterable[Sequence[Any]], numbers: int | None = None) -> None:
    """Print a table. From column `numbers` on, values are aligned right, and never cut to fit a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        numeric = numbers is not None and position >= numbers
        table.add_column(str(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if numbers is not None or not console.is_terminal:
        console.width = 10_000 if numbers is not None else 160
    console.print(table)


def _show_headline(results: "Results") -> None:
    from fljax.report import headline

    for caption, table in headline(results.data(rounds=False)):
        print(f"\n{caption}\n")
        _show(["aggregator", *table.columns], table.itertuples(), numbers=1)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[2]) >= int(found[1]):
        raise InputError(f"--shard takes I/N with I from 0 to N-1 (or from 1 to N), not '{text}'.")
    return int(found[1]) % int(found[2]), int(found[2])


@app.command()
def run(
    study: StudyFile,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The result folder; results/<study> by default.")
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Run only part I of N. Parts 0 and N are the same.")
    ] = "0/1",
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the cells over this Ray cluster.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no progress.")] = False,
) -> None:
    """Run what is missing, resume what was cut off, and print the table."""
    from fljax.backend import start_jax

    start_jax()  # before pandas imports PyArrow, whose thread would open a second heap
    from fljax.runner.cluster import execute_on_ray, keep_driver_on_cpu
    from fljax.runner.progress import quietly
    from fljax.runner.runner import run_study
    from fljax.study.study import load_study

    if ray:
        keep_driver_on_cpu()
    part, execute = _shard(shard), functools.partial(execute_on_ray, ray) if ray else None
    with quietly(quiet):
        results, cells, failed = run_study(load_study(study, _overrides(overrides)), out, part, execute)
    _show_headline(results)
    if failed:
        print(f"{len(failed)} of {len(cells)} cells failed. The same command tries them again.", file=sys.stderr)
        raise typer.Exit(FAILED)


@app.command()
def place(
    rule: Annotated[str, typer.Argument(help="A Python file of rules, or an entry such as '{name: krum, pre: nnm}'.")],
    overrides: Overrides = None,
    on: Annotated[str, typer.Option(metavar="STUDY", help="A study whose results come with fljax.")] = "leaderboard",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The result folder; results/placed_on_<study> by default.")
    ] = None,
) -> None:
    """Train one rule's cells of the leaderboard, and show its place among the shipped rows."""
    from fljax.report.tables.standings import verdict
    from fljax.shipped.placing import placed

    entry = rule if rule.endswith(".py") else _overrides([f"aggregator={rule}"])["aggregator"]
    table, folder, failed = placed(entry, on, out, _overrides(overrides))
    [(_, text)] = table.parts
    print(f"\n{table.caption}\n")
    _show(["aggregator", *text.columns], text.itertuples(), numbers=1)
    for row in table.numbers.query("source != 'shipped'").itertuples():
        print(f"\n{verdict(row, table.numbers['rank'].count())}")
    print(f"\nWrote {folder / table.name}.csv, .md and .tex.")
    if failed:
        print(f"{failed} cells failed. The same command tries them again.", file=sys.stderr)
        raise typer.Exit(FAILED)


@app.command()
def plan(
    study: StudyFile,
    overrides: Overrides = None,
    time: Annotated[
        bool, typer.Option("--time", help="Train two rounds of each task, and estimate the hours.")
    ] = False,
) -> None:
    """Validate every cell without training, and show the cells, compilations and memory."""
    from fljax.runner.plan import describe_plan
    from fljax.study.study import load_study

    lines, tasks = describe_plan(load_study(study, _overrides(overrides)), timed=time)
    print(*lines, "", sep="\n")
    _show(list(tasks[0]), [list(task.values()) for task in tasks], numbers=2)


@app.command()
def status(folder: Folder, every: Every = False) -> None:
    """Count the cells that are done, running, diverged, failed or missing."""
    from fljax.results.results import STATES, Results

    results = Results(folder, all=every)
    states = results.states()
    counts = collections.Counter(states.values())
    shown = [state for position, state in enumerate(STATES) if position < 5 or counts[state]]
    print(f"{results.name}: {len(states)} cells: " + ", ".join(f"{counts[state]} {state}" for state in shown))
    errors, tuned = results.errors(), [] if results.tuning is None else results.tuning["key"]
    names = list(dict.fromkeys(["dataset", "model", "aggregator", "attack", "seed", *results.axes, *tuned, "rounds"]))
    rows = [
        [cell, *row.astype(object).fillna(""), states[cell], errors.get(cell, "")]
        for cell, row in results.cells.set_index("cell")[names].iterrows()
        if states[cell] not in ("done", "missing")
    ]
    if rows:
        _show(["cell", *names, "state", "why"], rows, numbers=len(names) + 3)


@app.command()
def export(
    folder: Folder,
    rounds: Annotated[bool, typer.Option("--rounds", help="A row per cell and round.")] = False,
    clients: Annotated[bool, typer.Option("--clients", help="A row per cell, round and client.")] = False,
    every: Every = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the curves there for TensorBoard.")
    ] = None,
) -> None:
    """Write the results as CSV to standard output."""
    from fljax.interop.tensorboard import write_tensorboard
    from fljax.report.csv_text import to_csv
    from fljax.results.results import Results

    if clients and (rounds or tensorboard):
        raise InputError("--clients is a table of its own. Leave out --rounds and --tensorboard.")
    results = Results(folder, all=every)
    if tensorboard:
        print(f"Wrote {write_tensorboard(results, tensorboard)} runs to {tensorboard}.")
    else:
        table = results.clients if clients else results.rounds if rounds else results.cells
        sys.stdout.buffer.write(to_csv(table).encode())
        sys.stdout.flush()


@app.command()
def report(
    folder: Folder,
    versus: Annotated[str | None, typer.Option(metavar="RULE", help="Compare every rule with this one.")] = None,
    every: Every = False,
) -> None:
    """Write DIR/report: index.html, and every table and figure as a file."""
    print(fljax.load(folder, all=every).report(versus))


@app.command()
def verify(
    folder: Folder,
    replay: Annotated[bool, typer.Option("--replay", help="Also train each cell again, and compare.")] = False,
) -> None:
    """Check the stored files against their hashes."""
    from fljax.results.store import Store
    from fljax.results.verification import verify as verify_store

    verdict = verify_store(Store.existing(folder))
    if replay:
        from fljax.runner.replay import replay_all

        replay_all(verdict)
    replayed = "".join(f", {count} replayed {how}" for how, count in verdict.replayed.items())
    counts = (
        f"{verdict.intact} cells intact{replayed}, {verdict.unfinished} unfinished, {len(verdict.problems)} problems."
    )
    print(*verdict.problems, counts, sep="\n")
    if verdict.problems:
        raise typer.Exit(FAILED)


@app.command()
def prune(folder: Folder) -> None:
    """Delete the state that done cells keep for raising rounds. Every result stays."""
    from fljax.results.store import Store

    sizes = Store.existing(folder).prune()
    print(f"Deleted the kept state of {len(sizes)} cells, {sum(sizes) / 1e6:,.2f} MB.")


@app.command("import")
def import_(
    path: Annotated[Path, typer.Argument(help="A CSV file in export's columns, or RobustFL-Bench run folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The result folder to add them to.")],
    success_rate: Annotated[
        Literal["asr", "ttlr"] | None,
        typer.Option(help="What RobustFL-Bench's success rate is: ttlr in older revisions."),
    ] = None,
    num_classes: Annotated[
        int | None, typer.Option(min=2, help="Classes of a dataset that fljax does not know.")
    ] = None,
) -> None:
    """Take in results made elsewhere, as summary_only."""
    from fljax.interop.foreign import read_foreign
    from fljax.interop.importing import import_cells
    from fljax.results.store import Store

    cells = read_foreign(path, success_rate=success_rate, num_classes=num_classes)
    import_cells(cells, Store(out), path.stem)
    print(f"Imported {len(cells)} cells into {out}.")


@app.command()
def fit(
    study: StudyFile,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the encoder.")],
    overrides: Overrides = None,
) -> None:
    """Train the encoder of a study's attention rule for its task."""
    from fljax.aggregators.learned.encoder import Encoder
    from fljax.runner.fitted.preparing import prepare_study

    validation = cast(Encoder, prepare_study("attention", study, _overrides(overrides), out)).fitted_for["validation"]
    print("On the validation runs, where a client counts as detected when its weight is 0:\n")
    rows = [[name, *("" if x is None else f"{x:.3f}" for x in scores.values())] for name, scores in validation.items()]
    _show(["attack", "precision", "recall", "honest kept", "attackers' weight"], rows, numbers=1)
    print(f"\nWrote {out}.")


@app.command("list")
def list_(
    plugins: Annotated[list[Path] | None, typer.Argument(metavar="[FILE.py]...", help="Plugins to list too.")] = None,
) -> None:
    """Show the datasets, models, aggregators and attacks, with their options."""
    from fljax.catalogue import TITLES, catalogue
    from fljax.study.plugins import load_plugin
    from fljax.study.study import bundled_studies

    for key, rows in catalogue([component for path in plugins or () for component in load_plugin(path).components]):
        _show([TITLES[key], "", "Options"], rows)
        print()
    print(f"Bundled studies: {', '.join(bundled_studies())}")


@app.command()
def check(file: Annotated[Path, typer.Argument(metavar="FILE.py", help="A plugin file.")]) -> None:
    """Try a file's components: jit, client order, invalid rows, the smallest n."""
    from fljax.check import check as check_components
    from fljax.study.plugins import load_plugin

    findings = check_components(load_plugin(file).components)
    if not findings:
        raise InputError(
            f"{file} defines no rule or attack, nor anything else to try. Decorate a function, as with @fljax.attack."
        )
    _show(["component", "property", "outcome", "detail"], findings)
    if any(finding.outcome == "failed" for finding in findings):
        raise typer.Exit(FAILED)


def main() -> None:
    said: set[str] = set()

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            print(f"Note: {message}", file=sys.stderr)

    warnings.showwarning = note
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        code = app(prog_name="fljax")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        code = BAD_INPUT
    except OSError as error:
        where = f"{os.fspath(error.filename)}: " if error.filename else ""
        print(
            f"Error: {where}{error.strerror or error}. Finished cells are safe; mend this and run again.",
            file=sys.stderr,
        )
        code = FAILED
    except Exception as error:
        if not out_of_memory(error):
            raise
        print(f"Error: memory ran out ({brief(error)}). Choose a smaller model or dataset.", file=sys.stderr)
        code = FAILED
    except SystemExit as stop:
        code = stop.code
        if code == INTERRUPTED:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
    sys.exit(code)
