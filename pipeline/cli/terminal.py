"""Progress on stderr: a spinner on a terminal, plain lines in a log."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial

from .. import progress


@contextmanager
def working() -> Iterator[None]:
    """Shows the steps of the work inside, and keeps stdout for its result."""
    with _stdout_to_stderr():
        if not sys.stderr.isatty():
            with progress.listening(_logged_step):
                yield
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        # Names come from users, so nothing is read as markup.
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        spinners = Progress(*columns, console=console, transient=True)

        @contextmanager
        def live_step(description: str) -> Iterator[None]:
            task = spinners.add_task(description)
            try:
                with _timed(description, partial(spinners.console.print, style="dim")):
                    yield
            finally:
                spinners.remove_task(task)

        with spinners, progress.listening(live_step):
            yield


@contextmanager
def _logged_step(description: str) -> Iterator[None]:
    log = partial(print, file=sys.stderr, flush=True)
    log(f"{description} ...")
    with _timed(description, log):
        yield


@contextmanager
def _timed(description: str, tell: "partial[None]") -> Iterator[None]:
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= 1:
        tell(f"{description}: {seconds:.1f} s")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A model's code may print, from Python or from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
