"""`fsray run STUDY` and `python STUDY.py`, which are one command."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from fsray.cli import display
from fsray.cli.options import (
    INCOMPLETE,
    Data,
    Json,
    Out,
    Storage,
    TrackingUri,
    keeping_stdout_clear,
    new_app,
    plain_errors,
)
from fsray.running.console import echo
from fsray.running.study import Study
from fsray.study.places import DEFAULT_OUT
from fsray.tracking.addresses import given_tracking_uri


def run_as_script(study: Study, args: Sequence[str] | None, name: str | None = None) -> NoReturn:
    app = new_app()

    @app.command(help=study.question)
    def run(
        preset: Annotated[str, typer.Option(metavar="|".join(study.presets))] = "demo",
        assignments: Annotated[
            list[str] | None,
            typer.Option(
                "--set",
                metavar="KEY=V[,V...]",
                help="Replace an axis or a setting; several values make it an axis.",
            ),
        ] = None,
        data: Data = None,
        download: Annotated[
            bool, typer.Option("--download", help="Fetch missing data sets that need no login.")
        ] = False,
        out: Out = Path(DEFAULT_OUT),
        plan: Annotated[
            bool, typer.Option("--plan", help="Show the work and start nothing.")
        ] = False,
        estimate: Annotated[
            bool,
            typer.Option("--estimate", help="Plan, and time a few steps for the hours and disk."),
        ] = False,
        until_resolved: Annotated[
            int | None,
            typer.Option(metavar="N", help="Add seeds, up to N, while a claim is open."),
        ] = None,
        tune: Annotated[
            int | None,
            typer.Option(metavar="TRIALS", help="Give every arm a search with this budget."),
        ] = None,
        goal: Annotated[
            float | None,
            typer.Option(metavar="PERCENT", help="With ways=all, say how many labels reach this."),
        ] = None,
        as_json: Json = False,
        workers: Annotated[
            int | None, typer.Option(help="Trials at a time. Default: as many as fit.")
        ] = None,
        cpus_per_trial: Annotated[int, typer.Option(help="Threads for each trial.")] = 1,
        gpus_per_trial: Annotated[
            float | None,
            typer.Option(help="0, 1 or a fraction. Default: 1 if there is a GPU."),
        ] = None,
        address: Annotated[
            str | None,
            typer.Option(
                metavar="auto|HOST:PORT",
                help="A Ray cluster to join. Default: FSRAY_ADDRESS, or a private Ray.",
            ),
        ] = None,
        in_process: Annotated[
            bool,
            typer.Option(
                "--in-process", help="Run without Ray, so that print and breakpoint() work."
            ),
        ] = False,
        storage: Storage = None,
        tracking_uri: TrackingUri = None,
    ) -> None:
        common: dict[str, Any] = {
            **{"set": assignments or (), "data": data, "out": out, "storage": storage},
            **{"cpus_per_trial": cpus_per_trial, "gpus_per_trial": gpus_per_trial},
            **{"workers": workers, "until_resolved": until_resolved, "tune": tune},
        }
        if plan or estimate:
            with plain_errors(), keeping_stdout_clear(as_json):
                work = study.plan(preset, **common, estimate=estimate)
            if as_json:
                echo(json.dumps(work, indent=2))
            else:
                display.show_plan(study.name, work)
            return
        with plain_errors(), keeping_stdout_clear(as_json):
            results = study.run(
                preset,
                **common,
                address=address,
                in_process=in_process,
                goal=goal,
                download=download,
                tracking_uri=tracking_uri,
            )
        if as_json:
            echo(json.dumps(results.summary, indent=2))
        else:
            display.show_results(results, out, given_tracking_uri(tracking_uri))
        if results.summary["interrupted"] or not results.finished:
            raise typer.Exit(INCOMPLETE)

    app(args=args, prog_name=name)
    raise AssertionError("a typer app always exits")
