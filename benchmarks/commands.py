"""The time and the memory that one edgeship command takes."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def _summed_pss(process: int) -> int:
    """Of a process and its descendants, in bytes. The agents descend from sshd, and are not counted."""
    total = 0
    with suppress(OSError):
        folder = Path(f"/proc/{process}")
        found = re.search(r"^Pss:\s*(\d+)", (folder / "smaps_rollup").read_text(), re.MULTILINE)
        total = 1024 * int(found[1]) if found else 0
        for children in folder.glob("task/*/children"):
            total += sum(_summed_pss(int(child)) for child in children.read_text().split())
    return total


def run_edgeship(folder: Path, *words: str | Path) -> tuple[float, float]:
    """Seconds, and peak megabytes. They are sampled, since a child's rusage counts its parent's memory."""
    command, start, peak = [sys.executable, "-m", "edgeship", *words], time.perf_counter(), 0
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            peak = max(peak, _summed_pss(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
    if process.returncode != 0:
        raise RuntimeError(f"edgeship {words[0]} failed:\n{(folder / 'log').read_text()[-3000:]}")
    return time.perf_counter() - start, peak / 1e6
