"""Refusing a cell whose ε would not hold, because something else reveals the clients' data."""

from fljax.aggregators import fedavg
from fljax.engine.planning.accounting import Ledger, epsilon_of
from fljax.engine.task import flat_network
from fljax.errors import InputError
from fljax.inputs import Input
from fljax.registry import asks_for
from fljax.study.cells import Cell
from fljax.study.seen import may_have_trained_on


def _algorithm_leak(cell: Cell) -> str | None:
    clients, level = cell.settings.clients, cell.settings.privacy.level
    algorithm = clients.algorithm.component
    if level == "example":
        if algorithm.loss or "loss" in algorithm.needs:
            return f"{algorithm} reads the examples outside the clipped gradient. Use the level `local`."
        return None
    hooks = filter(None, (algorithm.begin, algorithm.send, algorithm.keep))
    if level == "client" and algorithm.serve:
        return f"{algorithm} lets the server read the updates before the noise. Use the level `example`."
    counts = algorithm.serve or any(asks_for(hook, "mean_effective_steps") for hook in hooks)
    if counts and (level == "client" or not clients.steps) and not algorithm.one_batch:
        remedy = "Use the level `example`" + ", or set clients.steps" * (level == "local")
        return f"{algorithm} shares each client's number of steps, which tells its size. {remedy}."
    return None


def _leak(cell: Cell) -> str | None:
    settings, level, rule = cell.settings, cell.settings.privacy.level, cell.labels["aggregator"]
    if level == "client" and (settings.defence.rule.component is not fedavg or settings.defence.pre):
        return (
            f"the noise is sized for a plain mean, and one client can move {rule} further. Use fedavg, or the level "
            "`local` or `example`."
        )
    if flat_network(cell.network).statistics and (level == "example" or settings.server.buffers == "separate"):
        return (
            f"{cell.labels['model']} sends batch-norm statistics without noise. Use a model with group norm, or none."
        )
    if settings.defence.needs & {Input.EVIDENCE, Input.REPORTED_EVIDENCE}:
        return f"{rule} asks each client for its accuracy, which has no noise. Choose another rule."
    if settings.uses_server_data and settings.partition.component.fixed:
        return f"{rule} reads the server's sets, which this partition takes from the clients. Choose another rule."
    if settings.attackers.data == "copied" and not settings.clean:
        return "attackers hold copies of the clients' data, and add no noise. Set attackers.data to own."
    if cell.tuned:
        return "tuning chooses by the clients' data, without noise. List the candidates under `matrix`, and report all."
    if cell.start and may_have_trained_on(cell):
        return "start_from gives a model that has seen this data without noise. Start afresh, or from other data."
    return _algorithm_leak(cell)


def check_privacy(cell: Cell) -> None:
    privacy = cell.settings.privacy
    if privacy.level == "none":
        return
    if leak := _leak(cell):
        raise InputError(f"at the level `{privacy.level}` no ε would hold: {leak}")
    epsilon_of(1.0, 1.0, 1, privacy.delta)  # refuses at once without the library
    if cell.source.loaded:
        Ledger(cell.settings, cell.source.dataset).noise()
