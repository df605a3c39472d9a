"""The files for people: tables, figures, and one page that holds them all."""

import base64
import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2

from fsray.errors import counted
from fsray.fewshot.exhibits import classes
from fsray.fewshot.results.own_classes import PICTURES
from fsray.report import answer, glossary
from fsray.report.exhibits import lineup
from fsray.report.exhibits.drawing import Chart, chart_files, house_style
from fsray.report.exhibits.evidence import claims_rule, claims_table, verdict_line
from fsray.report.exhibits.provenance import provenance_blocks, settings_block
from fsray.report.table import Table
from fsray.report.table_files import TableWriter
from fsray.results.record import StudyRecord


def report_files(record: StudyRecord, table: Table, with_figures: bool = True) -> dict[str, bytes]:
    """By their paths within the result folder. Without the figures, it takes no time."""
    files: dict[str, bytes] = {}
    sections: list[dict[str, Any]] = []
    problems = [] if with_figures else ["The run was stopped. `fsray report` draws the figures."]
    origin, writer = record.heading.title, TableWriter(record)

    def add_table(each: Table) -> None:
        files.update(writer.files(replace(each, title=f"{each.title} ({origin})"), "tables/"))

    def add_chart(chart: Chart) -> None:
        """The page is passed on, so it only refers to a figure with the user's images."""
        is_private = chart.name.startswith(PICTURES)
        images = chart_files(chart, origin) if record.pictures or not is_private else {}
        files.update({f"figures/{chart.name}.{suffix}": each for suffix, each in images.items()})
        png = None if is_private else base64.b64encode(images["png"])
        sections.append({"chart": chart, "png": png})

    for claims in claims_table(record):
        add_table(claims)
    with house_style():
        for make in lineup.EXHIBITS if with_figures else ():
            try:
                for exhibit in make(record if make in lineup.BY_POINT else record.first_round):
                    if isinstance(exhibit, Chart):
                        add_chart(exhibit)
                    else:
                        add_table(exhibit)
                        sections.append({"table": exhibit})
            except Exception as error:  # days of results must not hang on one figure
                problems.append(f"The report lacks {make.__name__}: {error!r}")
                warnings.warn(problems[-1], stacklevel=1)

    script = resources.files("fsray.report").joinpath("tables.js").read_text(encoding="utf-8")
    page = _template().render(
        heading=record.heading,
        script=script,
        # The page's policy lets no other script run.
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        on_claims=answer.on_claims(record),
        on_targets=answer.on_targets(record),
        on_classes=list(classes.answers(record.first_round)),
        next_steps=list(answer.next_steps(record)),
        ties_rule=answer.TIES_RULE,
        meanings=glossary.meanings(record),
        headings=glossary.HEADINGS,
        cautions=[*_cautions(record), *problems],
        verdicts=[row | {"line": verdict_line(row)} for row in record.verdicts.to_dict("records")],
        claims_rule=claims_rule(record),
        table=replace(table, folded=record.is_of_all_classes),
        sections=sections,
        provenance=[block for block in provenance_blocks(record) if block.rows],
        settings=settings_block(record),
    )
    return files | {"report.html": page.encode()}


def _cautions(record: StudyRecord) -> Iterator[str]:
    statuses = Counter(cell.status for cell in record.cells)
    if statuses["finished"] < len(record.cells):
        lacking = (f"{statuses[s]:,} {s}" for s in ("failed", "unfinished") if statuses[s])
        done = f"{statuses['finished']:,} of {counted(len(record.cells), 'cell')} finished"
        yield f"Incomplete: {done}, {' and '.join(lacking)}."
    if any(table.departures for table in record.heading.published):
        yield (
            "This is not the published protocol, so nothing here confirms or refutes a paper. The "
            "notes under the table say what differs."
        )
    if len(record.values["seed"]) == 1:
        yield "There is one seed, so nothing follows about any method."
    if record.varied_arm_axes and not (record.reference or record.is_of_all_classes):
        yield (
            "The grid has no baseline arm, so there are no paired differences. "
            "`fsray compare cells.csv` gives them against any arm."
        )


def _template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("fsray.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template("report.html.jinja")
