"""The commands for writing a method: `list`, `new` and `check`."""

import json
import shlex
from enum import StrEnum
from typing import Annotated

import typer

from fsray.cli import display
from fsray.cli.options import INCOMPLETE, Json, keeping_stdout_clear, plain_errors
from fsray.cli.study_files import load_study, run_file, shipped_studies, write_new_study
from fsray.errors import InputError
from fsray.running.console import echo

File = Annotated[
    str | None, typer.Argument(metavar="[FILE]", help="A Python file with steps of your own.")
]


class Kind(StrEnum):
    training = "training"
    adaptation = "adaptation"
    head = "head"


def list_studies_and_steps(file: File = None, as_json: Json = False) -> None:
    """List the studies that come with fsray, and the steps that a method can have."""
    with plain_errors(), keeping_stdout_clear(as_json):
        from fsray.fewshot.api.steps import describe_steps

        studies = {name: load_study(name).question for name in shipped_studies()}
        if file:
            run_file(file)
        steps = describe_steps()
    if as_json:
        echo(json.dumps({"studies": studies, "steps": steps}, indent=2))
        return
    display.show_rows(["study", "question"], list(studies.items()), label_columns=2)
    display.show_steps(steps)


def new(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    step: Annotated[
        Kind | None,
        typer.Option("--step", "--kind", help="The kind of step to start from; head by default."),
    ] = None,
    function: Annotated[
        bool, typer.Option("--function", help="Start from a function of your own.")
    ] = False,
    command: Annotated[
        bool, typer.Option("--command", help="Start from a script, written as NAME_train.py.")
    ] = False,
) -> None:
    """Write NAME.py, a working study with a few-shot step, a function or a command of your own."""
    with plain_errors():
        asked = {"function": function, "command": command, str(step): step}
        if len(kinds := [kind for kind, is_asked in asked.items() if is_asked]) > 1:
            raise InputError("Choose one of --step, --function and --command.")
        path = write_new_study(name, kinds[0] if kinds else Kind.head)
    echo(f"Wrote {path}. Run it with: python {shlex.quote(str(path))}")


def check(
    file: File = None,
    steps: Annotated[
        list[str] | None, typer.Option("--step", metavar="NAME", help="Only this step.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Replace a setting of the toy study."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Try the promises that every step must keep, on FILE's steps or on fsray's."""
    with plain_errors(), keeping_stdout_clear(as_json):
        from fsray.fewshot.api.check import check_steps
        from fsray.fewshot.methods.method import available_steps

        if file:
            run_file(file)
            if not steps and all(each.is_built_in for each in available_steps().values()):
                raise InputError(f"{file} registers no training, adaptation or head.")
        rows = check_steps(*steps or (), set=assignments or ())
    if as_json:
        echo(json.dumps(rows.to_dict("records"), indent=2))
    else:
        display.show_promises(rows.to_dict("records"))
    if not rows["kept"].all():
        raise typer.Exit(INCOMPLETE)
