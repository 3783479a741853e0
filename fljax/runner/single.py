"""One cell of a study, handed over for a loop of the user's own."""

from fljax.engine.federation import Federation, federate
from fljax.errors import InputError
from fljax.runner.allocation import on_host
from fljax.runner.calibration import calibrated
from fljax.runner.fitted.preparing import prepared
from fljax.runner.progress import Progress
from fljax.runner.reuse.prefix import started
from fljax.study.checks import check_study
from fljax.study.study import StudySource, load_study


def federation(study: StudySource | None = None, **settings: object) -> Federation:
    """One cell as pure functions, for `jax.jit`, `scan`, `vmap` and `grad`. Nothing is stored.

    Args:
        study: What `fljax.run` takes, if it describes one cell; by default, the default of every setting.
        **settings: Overrides, as for `fljax.run`, such as `seed=2`. They can narrow a matrix to one cell.

    Raises:
        InputError: For bad input, or a study of several cells.
    """
    loaded = load_study({} if study is None else study, settings)
    if len(loaded.cells) > 1:
        raise InputError(
            f"{loaded.origin} has {len(loaded.cells)} cells, and a federation is one. Choose a value on each axis, "
            "as in aggregator='krum', attack='none', seed=1."
        )
    [cell] = loaded.cells
    check_study(loaded, load=True)
    # Under `jit` every device repeats the server's work, and would call a function on the host once more.
    alone = {"devices": 1} if on_host(cell) else {}
    allocation = calibrated(loaded.execution.model_copy(update={"loop": "device"} | alone), [cell])
    task, lanes = allocation.place(cell)
    with Progress(0) as progress:
        ready = prepared(cell, allocation, None, progress)
        made = federate(ready, cell.source.dataset, lanes.everywhere(task), lanes)
        return started(made, cell, None, loaded.execution, progress)
