"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

LINE_SECONDS = 60
"""The longest silence in a log."""


def error_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    error_console().print(text)


class Progress:
    """Counts work in any unit, and estimates the time left from the work done since it began."""

    def __init__(self, total: float) -> None:
        self._console = error_console()
        self._live = self._console.is_terminal or self._console.is_jupyter
        columns: Iterable[Any] = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
        )
        self._bar = Bar(*columns, console=self._console, disable=not self._live, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("compiling", total=total, left="", visible=total > 0)
        self._total, self._done = total, 0.0
        self._began = self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    @property
    def left(self) -> str:
        seconds = (time.monotonic() - self._began) * max(self._total - self._done, 0) / (self._done or 1)
        return f"{timedelta(seconds=round(seconds))} left" if self._done else ""

    def advance(self, work: float, doing: str) -> None:
        self._done += work
        self._bar.update(self._task, completed=self._done, total=self._total, description=doing, left=self.left)
        if not self._live and time.monotonic() - self._spoke > LINE_SECONDS:
            self.note(doing)

    @contextlib.contextmanager
    def side_task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """A second bar, for work that the estimate of the time left does not cover."""
        task, began, done = self._bar.add_task(name, total=total, left=""), time.monotonic(), 0

        def advance(work: int) -> None:
            nonlocal done
            done += work
            self._bar.update(task, completed=done)
            if not self._live and time.monotonic() - self._spoke > LINE_SECONDS:
                self.note(f"{name}, {done / total:.0%}")

        self.note(name)
        try:
            yield advance
        finally:
            self._bar.remove_task(task)
            self._began += time.monotonic() - began

    def skip(self, work: float) -> None:
        """Work that need not be done, and so says nothing about the pace."""
        self._total -= work

    def note(self, text: str, always: bool = False) -> None:
        """A line for the log. Beside a bar it is shown only if it is marked `always`."""
        self._spoke = time.monotonic()
        if not self._live:
            self._console.print(f"{text} ({self.left})" if self.left else text)
        elif always:
            self._console.print(text)
