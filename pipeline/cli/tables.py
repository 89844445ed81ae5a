"""What the commands show. Every function takes values and prints them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from ..doctor import Finding
    from ..profiles import Profile
    from ..report import Report
    from ..store import Stored
    from ..validate.results import Validation

_Row = Sequence[str | Text]

_COLOURS = {"passed": "green", "ok": "green", "skipped": "yellow", "note": "yellow"}
_PROVEN = {"hardware": "hardware", "emulation": "emulation", "compiled": "nothing"}
_MAX_PASSED_OUTPUTS = 8
_MAX_DEVICES = 6


def _show_table(console: Console, headers: Sequence[str], rows: Iterable[_Row]) -> None:
    # A narrow terminal folds a name, and never cuts it.
    table = Table(*(Column(name, overflow="fold") for name in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    if table.row_count:
        console.print(table, new_line_start=True)
        console.print()


def _say(console: Console, text: str | Text) -> None:
    console.print(text, soft_wrap=True)


def _state(state: str) -> Text:
    return Text(state, style=_COLOURS.get(state, "bold red"))


def show_report(console: Console, report: "Report", out: Path | None) -> None:
    artifacts = ((a.model, a.target, a.image or a.bundle, a.reference or "") for a in report.artifacts)
    _show_table(console, ("model", "target", "artifact", "image name"), artifacts)
    if report.stages == ("convert",):
        outputs = ((m.model, ", ".join(o.name for o in m.signature.outputs), m.graph) for m in report.models)
        _show_table(console, ("model", "outputs", "graph"), outputs)
    headers = ("model", "target", "device", "output", "max error", "latency", "result")
    _show_table(console, headers, (row for each in report.validations for row in _validation_rows(each)))

    remarks = [f"note: {model.model}: {note}" for model in report.models for note in model.notes]
    for each in (*report.models, *report.validations):
        remarks += (f"warning: {each.model}: {warning}" for warning in each.warnings)
    remarks += (f"warning: {warning}" for warning in report.warnings)
    remarks += (f"{v.status}: {v.model} for {v.target}: {v.error}" for v in report.validations if v.error)
    for remark in dict.fromkeys(remarks):
        _say(console, remark)
    if report.error is None:
        verdict = _state("passed" if report.passed else "did not pass")
        _say(console, verdict if out is None else Text.assemble(verdict, f": see {out / 'report.json'}"))


def _validation_rows(validation: "Validation") -> Iterator[_Row]:
    latency = "emulated" if validation.emulated else ""
    if validation.latency_ms is not None:
        latency = f"{validation.latency_ms.p50:.{3 if validation.latency_ms.p50 < 1 else 1}f} ms"
    shown = [o for i, o in enumerate(validation.outputs) if i < _MAX_PASSED_OUTPUTS or not o.passed]
    outputs: list[_Row] = [
        (
            output.name if output.passed else Text(f"{output.name} (wrong)", style="red"),
            "" if output.max_abs_error is None else f"{output.max_abs_error:.1e}",
        )
        for output in shown
    ]
    if hidden := len(validation.outputs) - len(shown):
        outputs.append((f"{hidden} more", ""))
    first, *others = outputs or [("", "")]
    yield (validation.model, validation.target, validation.device, *first, latency, _state(validation.status))
    yield from (("", "", "", *output, "", "") for output in others)


def show_plan(console: Console, plan: dict[str, Any]) -> None:
    def abridged(names: list[str]) -> str:
        more = f" and {len(names) - _MAX_DEVICES} more" if len(names) > _MAX_DEVICES else ""
        return ", ".join(names[:_MAX_DEVICES]) + more

    _say(console, f"stages: {', '.join(plan['stages'])}")
    rows = (
        (each["model"], each["target"], each["profile"], each["reference"] or "", abridged(each["devices"]))
        for each in plan["artifacts"]
    )
    _show_table(console, ("model", "target", "profile", "image name", "devices"), rows)
    if plan["warnings"]:
        _say(console, "\n".join(["The run will need these:", *plan["warnings"]]))


def show_profiles(console: Console, profiles: Sequence["Profile"]) -> None:
    rows = ((p.name, p.architecture, _PROVEN[p.proven], p.description) for p in profiles)
    _show_table(console, ("profile", "architecture", "has run on", "for"), rows)


def show_findings(console: Console, findings: Sequence["Finding"]) -> None:
    rows = ((finding.subject, _state(finding.state), finding.detail) for finding in findings)
    _show_table(console, ("what", "state", "detail"), rows)


def show_cache(console: Console, root: Path, stored: Sequence["Stored"]) -> None:
    kinds = {kind: [each.size for each in stored if each.kind == kind] for kind in {e.kind for e in stored}}
    groups = [*sorted(kinds.items()), ("total", [each.size for each in stored])]
    _say(console, str(root))
    rows = ((kind, str(len(sizes)), f"{sum(sizes) / 1e6:,.1f} MB") for kind, sizes in groups)
    _show_table(console, ("kind", "entries", "size"), rows)
