"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import contextlib
import html
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

LINE_SECONDS = 60
"""The longest silence in a log."""


def error_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    error_console().print(text)


class _TerminalBar:
    def __init__(self, console: Console) -> None:
        doing, left = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[left]}"))
        columns = doing, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), left
        self._bar = Bar(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("compiling", total=1, left="")
        self._bar.start()

    def show(self, doing: str, share: float, left: str) -> None:
        self._bar.update(self._task, description=doing, completed=share, left=left)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """An output that is updated in place. Unlike rich's bar, it needs no widget extension."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": "compiling"}, raw=True, display_id=True)
        self._shown = 0.0

    def show(self, doing: str, share: float, left: str) -> None:
        if time.monotonic() - self._shown > 0.5:
            self._shown = time.monotonic()
            bar = f'<progress value="{share:.4f}"></progress> {html.escape(doing)} &nbsp; {left}'
            self._output.update({"text/html": bar, "text/plain": f"{doing} {left}"}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)


class Progress:
    """Counts work in any unit, and estimates the time left from the work done since it began."""

    def __init__(self, total: float) -> None:
        self._console = error_console()
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._total, self._done = total, 0.0
        self._began = self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_jupyter:
            self._bar = _NotebookBar()
        elif self._console.is_terminal:
            self._bar = _TerminalBar(self._console)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar:
            self._bar.close()

    def _show(self, doing: str, share: float, left: str) -> None:
        if self._bar:
            self._bar.show(doing, share, left)
        elif time.monotonic() - self._spoke > LINE_SECONDS:
            self._spoke = time.monotonic()
            self._console.print(f"{doing} ({left})")

    def advance(self, work: float, doing: str) -> None:
        self._done += work
        self._show(doing, self._done / max(self._total, self._done), _left(self._began, self._done, self._total))

    @contextlib.contextmanager
    def side_task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Work with a count of its own, which the estimate for the rest does not cover."""
        began, done = time.monotonic(), 0

        def advance(work: int) -> None:
            nonlocal done
            done += work
            self._show(name, done / total, _left(began, done, total))

        try:
            yield advance
        finally:
            self._began += time.monotonic() - began

    def skip(self, work: float) -> None:
        """Work that need not be done, and so says nothing about the pace."""
        self._total -= work

    def note(self, text: str, always: bool = False) -> None:
        """A line for the log. Beside a bar it is shown only if it is marked `always`."""
        self._spoke = time.monotonic()
        if always:
            self._console.print(text)
        elif not self._bar:
            self._console.print(f"{text} ({_left(self._began, self._done, self._total)})")


def _left(began: float, done: float, total: float) -> str:
    if not done:
        return "time left unknown"
    return f"{timedelta(seconds=round((time.monotonic() - began) * max(total - done, 0) / done))} left"
