"""Plans and results on standard output."""

import itertools
import os
import shlex
import shutil
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from fsray.errors import counted
from fsray.host.secrets import redact
from fsray.running.console import PlainConsole, duration, echo, print_rows
from fsray.study.places import DEFAULT_OUT
from fsray.tracking.addresses import experiment_name

if TYPE_CHECKING:
    from fsray.report.table import Table as TextTable
    from fsray.results.folder import Results


def show_plan(study: str, plan: dict[str, Any]) -> None:
    console = PlainConsole()
    console.print(
        f"{study}, {plan['preset']} preset: {counted(plan['cells'], 'cell')}", style="bold"
    )
    for axis, values in plan["axes"].items():
        console.print(f"  {axis}: {', '.join(map(str, values))}", soft_wrap=True)
    rows = [
        [kind, *map(str, (count["total"], count["cached"], count["total"] - count["cached"]))]
        for kind, count in plan["stages"].items()
    ]
    header = ["stage", "total", "cached", "to run"]
    if cost := plan.get("estimate"):
        header += ["time", "disk"]
        for row in rows:
            if own := cost["stages"].get(row[0]):
                row += [duration(own["seconds"]), decimal(own["disk_bytes"])]
    show_rows(header, rows, label_columns=1)
    if cost:
        searches = " It includes the searches." if plan["searches"] else ""
        console.print(f"Estimate: {_cost(cost)}.{searches}", soft_wrap=True)
    if most := plan.get("at_most"):
        due = sum(count["total"] - count["cached"] for count in most["stages"].values())
        console.print(
            f"That is the least work. If claims stay unresolved up to {most['seeds']} seeds, it is "
            f"{most['cells']:,} cells with {counted(due, 'stage')} to run"
            + (f": {_cost(most['estimate'])}." if cost else "."),
            soft_wrap=True,
        )
    if designs := plan.get("designs"):
        _show_designs(designs)
    for search in plan["searches"]:
        console.print(
            f"{search['name']}: {search['done']} of {search['trials']} trials done, scored on "
            f"{search['scored_on']}. Its stages are not counted above.",
            soft_wrap=True,
        )
    for warning in (*plan["reasons"], *plan["warnings"]):
        console.print(warning, soft_wrap=True)
    if plan["problems"]:
        console.print("Before this can run:")
        for problem in plan["problems"]:
            console.print(f"- {problem}", soft_wrap=True)


def _show_designs(designs: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        [each["design"], "yes" if each["chosen"] else "", f"{each['rows']:,}", f"{each['cells']:,}"]
        for each in designs
    ]
    show_rows(["design", "chosen", "rows", "cells"], rows, label_columns=2)
    for name, pairs in (item for each in designs for item in each["confounds"].items()):
        others = ", ".join(map(" × ".join, pairs))
        PlainConsole().print(f"The fraction confounds {name} with {others}.", soft_wrap=True)


def show_results(results: "Results", out: Path, tracking_uri: str | None) -> None:
    console, table, summary = PlainConsole(), results._compact or results.table, results.summary
    console.print(f"\n{table.title}", style="bold")
    console.print(f"{table.question}\n", soft_wrap=True)
    show_blocks(table)
    for each in results._effect_tables:
        console.print(f"\n{each.title}", style="bold")
        show_blocks(each)
    if results._answer:
        console.print(f"\n{results._answer}", style="bold", soft_wrap=True)
    _show_verdicts(results)

    computed = sum(count["computed"] for count in summary["stages"].values())
    console.print(
        f"\n{summary['cells']['finished']:,} of {counted(len(results.cells), 'cell')} finished; "
        f"{counted(computed, 'stage')} computed in {summary['wall_seconds']:,.0f} s.",
        soft_wrap=True,
    )
    if not results.finished:
        cause = "Interrupted" if summary["interrupted"] else "Some cells failed"
        console.print(f"{cause}. The same command runs what is missing.", style="bold red")
    _show_files(results)
    where = redact(tracking_uri) if tracking_uri else _ui_command(out)
    experiment = experiment_name(summary["study"], summary["preset"])
    console.print(f"MLflow: {where}  (experiment {experiment})", soft_wrap=True)


def show_rewritten(results: "Results") -> None:
    finished = results.summary["cells"]["finished"]
    echo(f"{results.table.title}: {finished:,} of {counted(len(results.cells), 'cell')} finished")
    _show_files(results)


def show_blocks(table: "TextTable") -> None:
    console = PlainConsole()
    for block in table.blocks:
        if block.title:
            console.print(block.title, style="bold")
        show_rows(block.header, block.rows, block.label_columns, block.bold)
    for note in table.notes:
        console.print(f"- {note}", soft_wrap=True)


def _show_verdicts(results: "Results") -> None:
    console = PlainConsole()
    if len(results.claims):
        console.print(f"\nClaims, under the {results.summary['preset']} preset", style="bold")
    for row in results._verdicts:
        console.print(f"{row['verdict']:<13}{row['claim']}", style="bold", soft_wrap=True)
        console.print(f"{'':<13}{row['brief']}", soft_wrap=True)


def _show_files(results: "Results") -> None:
    console, folder = PlainConsole(), results.folder
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    console.print(f"Report: {shown / 'report.html'}", soft_wrap=True)
    console.print(f"Files:  {shown}/ (table.tex, figures/, cells.csv and more)", soft_wrap=True)
    if results.earlier:
        kept = shown / results.earlier.relative_to(folder)
        console.print(f"Before: {kept}/ (the results that these replace)", soft_wrap=True)


def show_steps(steps: Sequence[Mapping[str, Any]]) -> None:
    console = PlainConsole()
    console.print("A method is up to one step of each kind, joined by +, such as adabn+logistic.")
    for kind, of_kind in itertools.groupby(steps, key=lambda step: step["kind"]):
        console.print(f"\n{kind.capitalize()}s", style="bold")
        for step in of_kind:
            settings = ", ".join(f"{key}={value}" for key, value in step["settings"].items())
            whose = "(yours) " if step["own"] else ""
            lines = [f"  {step['name']:<13} {whose}{step['summary']}".rstrip()]
            lines.append(f"Sees: {'; '.join(step['sees'])}")
            if settings:
                lines.append(f"Settings: {settings}")
            console.print(f"\n{'':<16}".join(lines), soft_wrap=True)


def show_promises(rows: Sequence[Mapping[Any, Any]]) -> None:
    console = PlainConsole()
    for step, own in itertools.groupby(rows, key=lambda row: row["step"]):
        console.print(step, style="bold")
        for row in own:
            line = f"  {'kept' if row['kept'] else 'BROKEN':<7}{row['promise']}"
            console.print(line if row["kept"] else f"{line}: {row['fault']}", soft_wrap=True)


def show_rows(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    label_columns: int = 0,
    bold: Container[tuple[int, int]] = (),
) -> None:
    print_rows(PlainConsole(), header, rows, label_columns, bold)


def _cost(cost: Mapping[str, Any]) -> str:
    return (
        f"{cost['device_hours']:,.2f} device-hours ({cost['device']}) and "
        f"{decimal(cost['disk_bytes'])}; about {duration(3600 * cost['hours'])} here with "
        f"{counted(cost['workers'], 'worker')}"
    )


def _ui_command(out: Path) -> str:
    program = Path(sys.executable).with_name("fsray")
    name = "fsray" if shutil.which("fsray") or not program.exists() else os.path.relpath(program)
    options = [] if out == Path(DEFAULT_OUT) else ["--out", str(out)]
    return shlex.join([name, "ui", *options])
