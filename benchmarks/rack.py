"""Validation of many SSH devices on loopback: its time, and this side's memory as summed PSS."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from edgeship.cli.starter import write_project

from tests.sshd import running_sshd

_EDGESHIP = (sys.executable, "-m", "edgeship")
_DEVICES = """
device_defaults: {{target: here, identity_file: sshd/id, known_hosts: sshd/known_hosts}}
devices:
  "cam-[001:{count:03}]": {{connect: "ssh://127.0.0.1:{port}", workdir: "~/{count}/{{name}}"}}
"""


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


def _validate(project: Path, count: int) -> tuple[float, int]:
    command = [*_EDGESHIP, "validate", "rack.yaml", "--from", "build", "--out", "checked"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            peak = max(peak, _summed_pss(run.pid))
            with suppress(subprocess.TimeoutExpired):
                run.wait(0.25)
    seconds = time.perf_counter() - start
    written = json.loads((project / "checked/report.json").read_bytes())
    if sum(each["passed"] for each in written["validations"]) != count:
        sys.exit(
            f"not every device passed: {written['error'] or {v['error'] for v in written['validations']}}"
        )
    return seconds, peak


def report(counts: tuple[int, ...] = (10, 100)) -> str:
    lines = ["| SSH devices | Files | Seconds | For each device | Summed PSS, MB |", "| --- " * 5 + "|"]
    with tempfile.TemporaryDirectory() as scratch, running_sshd(Path(scratch, "sshd")) as sshd:
        project = Path(scratch)
        write_project(project)
        subprocess.run([*_EDGESHIP, "package"], cwd=project, check=True, capture_output=True)
        for count in counts:
            devices = _DEVICES.format(count=count, port=sshd.port)
            (project / "rack.yaml").write_text((project / "deploy.yaml").read_text() + devices)
            for files in ("sent", "there already"):
                seconds, peak = _validate(project, count)
                lines.append(
                    f"| {count} | {files} | {seconds:.1f} | {seconds / count:.2f} | {peak / 1e6:.0f} |"
                )
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rack", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three devices, to see that it runs")
    print(report((3,)) if parser.parse_args().quick else report())
