"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import Console
from rich.text import Text

LINE_SECONDS = 60
"""The longest silence in a log."""


_QUIET = ContextVar("quiet", default=False)


@contextlib.contextmanager
def quietly(quiet: bool) -> Iterator[None]:
    token = _QUIET.set(quiet)
    try:
        yield
    finally:
        _QUIET.reset(token)


def _console() -> Console:
    if _QUIET.get():
        return Console(quiet=True, markup=False, force_terminal=False, force_jupyter=False)
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    _console().print(text)


class _TimeLeft(rich.progress.ProgressColumn):
    """By the pace of the whole task. rich's own column looks at the last seconds, and rounds end in bursts."""

    def render(self, task: rich.progress.Task) -> Text:
        if not task.completed:
            return Text("time left unknown")
        seconds = (task.elapsed or 0) * max(task.remaining or 0, 0) / task.completed
        return Text(f"{timedelta(seconds=round(seconds))} left")


class Progress:
    """Counts work in any unit, and estimates the time left from the work done since it began."""

    def __init__(self, total: float) -> None:
        console, self._left = _console(), _TimeLeft()
        self._in_log = not (console.is_terminal or console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            self._left,
            console=console,
            transient=True,
            refresh_per_second=2,
        )
        self._bar.add_task("compiling", total=total)
        self._task, self._shown = self._bar.tasks[0], time.monotonic()

    def __enter__(self) -> Self:
        if self._bar.console.is_jupyter:  # rich's own live display would need a widget extension
            from IPython.display import display

            self._output = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        elif not self._in_log:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.console.is_jupyter:
            self._output.update({"text/plain": ""}, raw=True)
        elif not self._in_log:
            self._bar.stop()

    def _advance(self, task: rich.progress.Task, work: float) -> None:
        self._bar.advance(task.id, work)
        silence = time.monotonic() - self._shown
        if self._in_log and silence > LINE_SECONDS:
            self.note(f"{task.description} ({self._left.render(task)})", always=True)
        elif self._bar.console.is_jupyter and silence > 0.5:
            self._shown = time.monotonic()
            self._output.update(self._bar.make_tasks_table(self._bar.tasks))

    def advance(self, work: float, doing: str) -> None:
        self._task.description = doing
        self._advance(self._task, work)

    @contextlib.contextmanager
    def side_task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Work with a count of its own, which the estimate for the rest does not cover."""
        self._bar.add_task(name, total=total)
        task = self._bar.tasks[-1]
        try:
            yield lambda work: self._advance(task, work)
        finally:
            self._task.start_time = (self._task.start_time or 0) + (task.elapsed or 0)
            self._bar.remove_task(task.id)

    def skip(self, work: float) -> None:
        """Work that need not be done, and so says nothing about the pace."""
        self._bar.update(self._task.id, total=(self._task.total or 0) - work)

    def note(self, text: str, always: bool = False) -> None:
        """A line for the log. Beside a bar it is shown only if it is marked `always`."""
        if always or self._in_log:
            self._shown = time.monotonic()
            self._bar.console.print(text if always else f"{text} ({self._left.render(self._task)})")
