"""A study: one question, as a grid in several sizes."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fsray.errors import InputError, unknown
from fsray.host.output import Reporter
from fsray.host.paths import Location
from fsray.running.console import stderr_console, step_reporter
from fsray.search.declaration import Declared, choose_searches, is_search_key
from fsray.settings import Overrides, Value, settings_from
from fsray.study.claims import Claim, check_claims
from fsray.study.components import FULL, Ablation, Components, ablation_of, declared_components
from fsray.study.grid import Grid, Point
from fsray.study.places import DEFAULT_OUT, Places
from fsray.study.task import Task, default_task
from fsray.tracking.addresses import default_uri, given_tracking_uri

if TYPE_CHECKING:
    from fsray.engine.resources import DeviceKind
    from fsray.results.folder import Results
    from fsray.results.heading import Heading
    from fsray.results.verdicts import Rounds
    from fsray.running.planning import Planner


@dataclass(frozen=True)
class Study:
    """One question, as a grid of runs.

    Settings apply in this order, the later winning: preset, `settings`, `axes`, `set`.

    Args:
        name: Names the output folder and the MLflow experiment.
        question: One sentence, shown above the table.
        function: Your own experiment. Its parameters are the settings, and it returns a mapping of
            metrics, or yields one after each epoch.
        command: Your own program, with a `{placeholder}` for each setting. It prints its metrics
            as lines of JSON, or as `metrics` says. A study with neither is a few-shot one.
        metrics: For a command: each metric's regular expression, with a group around the number.
        timeout: The seconds after which a run of the function or command is stopped, and fails.
        metric: What tables, claims and verdicts use by default. `min:NAME` says that lower is
            better. A few-shot study has `accuracy`.
        axes: The settings that vary in every preset, each with its values.
        baseline: The arm that overhead is relative to, as a value for some of the axes.
        arms: Settings by name. They make the axis `arm`, whose first value is the baseline's.
        components: The parts of the method that `settings` describes: each one's name, and the
            settings that take it out, or a `Component`. A list of names sets each to False.
        design: The rows that an ablation runs. One or a list of `leave_one_out`, `add_one_in`,
            `ladder`, `factorial` and `fractional`.
        sensitivity: For some numeric settings, the values at which the full method also runs.
        one_at_a_time: Only the baseline, and the cells that change one of its values.
        settings: Settings that hold in every preset.
        presets: Settings by preset name. A list of values makes an axis, and so does a mapping
            from each value to the settings that come with it. By default there is one, `demo`.
        leave_out: Combinations of values that get no cell, unless `set` names all their keys.
            Any value of a list will do.
        timed_alone: Give each stage a device to itself, and redo stored ones that shared theirs.
        search: A search whose best point the cells take; a list of them, each for an arm of its
            own; or a mapping of them by name, of which one runs. `Search("auto")` tunes every
            arm in the ranges that its code declares.
        claims: What the study should show. Each gets a verdict.
        published: Tables of a paper's figures to show beside the results: names, or CSV files.
        names: What LaTeX tables and figures call a value, an axis or a column, such as
            `{"bn": "BN"}`. A name that starts with `latex:` is LaTeX.
        columns: The columns of `table.tex`, in order: a target, `targets` for all of them, `mean`,
            `time`, `FLOPs`, `train time`, `train FLOPs`, `also saw` or any metric.
        caption: The caption of `table.tex`.
    """

    name: str
    _: KW_ONLY
    presets: Mapping[str, Mapping[str, object]] = field(default_factory=lambda: {"demo": {}})
    function: Callable[..., Any] | None = None
    command: str | Sequence[str] | None = None
    metrics: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    metric: str = ""
    question: str = ""
    axes: Mapping[str, Iterable[object]] = field(default_factory=dict)
    baseline: Mapping[str, object] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)
    leave_out: Sequence[Mapping[str, object]] = ()
    timed_alone: bool = False
    search: Declared = None
    claims: Sequence[Claim] = ()
    published: Sequence[Location] = ()
    arms: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    components: Components = ()
    design: str | Sequence[str] = "leave_one_out"
    sensitivity: Mapping[str, Iterable[float]] = field(default_factory=dict)
    one_at_a_time: bool = False
    names: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[str] = ()
    caption: str = ""
    _file: Path | None = field(default_factory=lambda: _calling_file(), repr=False, compare=False)

    def run(
        self,
        preset: str = "demo",
        *,
        set: Overrides = (),
        data: Location | None = None,
        out: Location = DEFAULT_OUT,
        storage: Location | None = None,
        download: bool = False,
        tracking_uri: str | None = None,
        workers: int | None = None,
        cpus_per_trial: int = 1,
        gpus_per_trial: float | None = None,
        progress: bool = True,
        address: str | None = None,
        in_process: bool = False,
        until_resolved: int | None = None,
        tune: int | None = None,
        goal: float | None = None,
    ) -> "Results":
        """Compute what the store lacks, write the result files and log to MLflow.

        Raises `InputError` before anything is trained. A cell that fails, or that Ctrl-C leaves
        unfinished, raises nothing and shows in the results. A search that cannot end raises
        `StageError` or `KeyboardInterrupt`, since its cells are not known yet.

        With `in_process` the stages run here, without Ray, so `print` and `breakpoint()` work.
        `until_resolved` adds seeds, up to that many, while a claim or a component's effect is open.
        `tune` gives every arm a search with the work of that many trials. With `ways=all`, the
        report says how many labels reach the balanced accuracy `goal`.
        """
        from fsray.engine.in_process import InProcessRunner
        from fsray.engine.resources import Request
        from fsray.engine.runner import Runner
        from fsray.running.study_code import recipe_of
        from fsray.running.whole_run import run_study
        from fsray.tracking.link import Link

        grid = self._grid(preset, set, tune)
        # A live bar would draw over a debugger's prompt.
        console = stderr_console(progress, redrawn=not in_process)
        flags = {"preset": preset, "until-resolved": until_resolved, "tune": tune, "goal": goal}
        self._task.import_code()
        recipe = recipe_of(self._file, self._layers(preset, set)[-1], flags, self._task)
        heading = replace(self._heading(preset, grid, until_resolved, goal, set), recipe=recipe)
        places, report = Places.of(data, out, storage), step_reporter(console)
        request = Request(workers, cpus_per_trial, gpus_per_trial, *self._of_requests)
        say = partial(console.print, soft_wrap=True)
        runner = (InProcessRunner if in_process else Runner)(request, address, places.store, say)
        if download:
            self._task.planner(places, report, download=True).download(grid)
        how = heading.rounds, tune, runner.kind_of_device
        make_planner = partial(self._planner, preset, set, places, report, True, *how)
        uri = given_tracking_uri(tracking_uri) or default_uri(places.out)
        link = Link(uri, places.out, self.name, preset, say, places.store)
        return run_study(heading, make_planner, places, runner, link, console)

    def plan(
        self,
        preset: str = "demo",
        *,
        set: Overrides = (),
        data: Location | None = None,
        out: Location = DEFAULT_OUT,
        storage: Location | None = None,
        estimate: bool = False,
        workers: int | None = None,
        cpus_per_trial: int = 1,
        gpus_per_trial: float | None = None,
        until_resolved: int | None = None,
        tune: int | None = None,
    ) -> dict[str, Any]:
        """The work that `run` would do. It starts nothing, and works before the data is there.

        With `estimate` it needs the data, and times a few steps of each kind of stage here.
        """
        from fsray.engine.resources import Request
        from fsray.engine.runner import implied_address
        from fsray.running.planning import preview

        heading = self._heading(
            preset, self._grid(preset, set, tune), until_resolved, overrides=set
        )
        places, report = Places.of(data, out, storage), step_reporter(stderr_console())
        places.has_store()  # refuses one that cannot be read
        request = Request(workers, cpus_per_trial, gpus_per_trial, *self._of_requests)
        how = heading.rounds, tune, request.device(implied_address())
        planner = self._planner(preset, set, places, report, estimate, *how)
        return preview(planner, heading, request if estimate else None)

    def main(self, args: Sequence[str] | None = None) -> NoReturn:
        """Run as the command line says, and exit."""
        from fsray.cli.run_command import run_as_script

        run_as_script(self, args)

    @property
    def _of_requests(self) -> tuple[bool, Callable[[], int]]:
        return self.timed_alone, self._task.count_gpus

    @cached_property
    def _task(self) -> Task:
        if self.function is not None and self.command is not None:
            raise InputError("A study has a `function` or a `command`, and not both.")
        if self.metrics and self.command is None:
            raise InputError("`metrics` has patterns for a command's output, and there is none.")
        if self.function is None and self.command is None:
            if self.timeout is not None:
                raise InputError("`timeout` is for a study of a function or a command.")
            return default_task(self.metric)
        from fsray.tasks.command import CommandTask
        from fsray.tasks.function import FunctionTask
        from fsray.tasks.task import values_in_the_study

        layers = [*self.presets.values(), self.settings, self._axes(), self.baseline]
        layers.append(self.sensitivity)
        layers += [e.off for e in declared_components(self.components).values()]
        shared = self.metric, values_in_the_study(map(_of_cells, layers), self.search), self.timeout
        if self.function is not None:
            return FunctionTask(self.function, *shared)
        return CommandTask(self.command or "", self.metrics, *shared)

    def _layers(self, preset: str, overrides: Overrides) -> list[Mapping[str, object]]:
        for name in (self.name, *self.presets):
            if not re.fullmatch(r"\w[\w.+-]*", name):
                raise InputError(
                    f"{name!r} becomes the name of a folder: use letters, digits and _ . + - only."
                )
        if preset not in self.presets:
            raise unknown("preset", preset, self.presets)
        return [self.presets[preset], self.settings, self._axes(), settings_from(overrides)]

    def _axes(self) -> Mapping[str, Iterable[object]]:
        for name, settings in self.arms.items():
            if not isinstance(settings, Mapping):
                raise InputError(f"The arm {name!r} needs its settings, like {{'norm': 'fn'}}.")
        return {"arm": self.arms, **self.axes} if self.arms else self.axes

    @property
    def _is_ablation(self) -> bool:
        if not isinstance(self.sensitivity, Mapping):
            raise InputError("`sensitivity` has values by setting, like {'lr': [0.01, 0.1, 1]}.")
        if self.design != "leave_one_out" and not self.components:
            raise InputError("`design` is for a study with `components`.")
        return bool(self.components or self.sensitivity)

    def _ablation(
        self, preset: str, overrides: Overrides, is_tuned: bool = True
    ) -> tuple[Ablation, dict[str, Point]]:
        if "arm" in self._axes():
            raise InputError("`components` and `sensitivity` make the arms, so leave out `arms`.")
        full = Grid.of(*map(_of_cells, self._layers(preset, overrides)), task=self._task)
        return ablation_of(self.components, self.design, self.sensitivity, full, is_tuned)

    def _grid(self, preset: str, overrides: Overrides = (), tune: int | None = None) -> Grid:
        layers = self._layers(preset, overrides)
        arms, first, of_cells = self.arms, [*self._axes()], list(map(_of_cells, layers))
        if self._is_ablation:  # its arms come last, so that `set` changes the full method alone
            arms = self._ablation(preset, overrides, is_tuned=bool(tune or self.search))[1]
            first.insert(0, "arm")
            of_cells += [{"arm": arms}, *({"arm": e["arm"]} for e in layers if "arm" in e)]
        grid = Grid.of(*of_cells, first=first, task=self._task)
        for arm in (*grid.axes.get("arm", ()), *filter(None, [self._baseline().get("arm")])):
            if arms and arm not in arms:
                raise unknown("arm", str(arm), arms)
        if self.one_at_a_time:
            grid = grid.around(self._baseline())
        return grid.leaving_out(hole for hole in self.leave_out if hole.keys() - layers[-1].keys())

    def _planner(
        self,
        preset: str,
        overrides: Overrides,
        places: Places,
        report: Reporter,
        for_run: bool,
        rounds: "Rounds | None" = None,
        tune: int | None = None,
        device: "DeviceKind" = "cpu",
    ) -> "Planner":
        from fsray.running.planning import Planner

        layers = self._layers(preset, overrides)
        settings = {key: value for layer in layers for key, value in layer.items()}
        search = choose_searches(self._task, self.search, settings, tune, held=layers[-1].keys())
        parts = declared_components(self.components).values()
        off = [(key, self._task.parse(key, e)) for part in parts for key, e in part.off.items()]
        search = replace(search, holds_arms=self._is_ablation, off=off)
        of_task = self._task.planner(places, report, download=for_run)
        grid = of_task.completed(self._grid(preset, overrides, tune), places.store, device)
        if rounds:
            grid = replace(grid, axes=grid.axes | {"seed": list[Value](rounds.seeds)})
        claims = check_claims(self.claims, self._task)
        return Planner(
            grid,
            self._baseline(),
            search,
            self.timed_alone,
            of_task,
            places,
            rounds,
            claims,
            self.columns,
        )

    def _baseline(self) -> dict[str, Value]:
        """The baseline arm. An axis that needs a baseline and is given none has its first value."""
        needed = self._axes() if self.one_at_a_time else {"arm": self.arms} if self.arms else {}
        firsts = {
            axis: next(iter(values), "")
            for axis, values in needed.items()
            if axis not in self._task.standing_axes and not isinstance(values, str)
        }
        if self._is_ablation:
            firsts["arm"] = FULL
        return {
            key: self._task.parse(key, value) for key, value in {**firsts, **self.baseline}.items()
        }

    def _heading(
        self,
        preset: str,
        grid: Grid,
        until_resolved: int | None = None,
        goal: float | None = None,
        overrides: Overrides = (),
    ) -> "Heading":
        from fsray.report.paper import PaperForm
        from fsray.results.record import heading_of
        from fsray.results.verdicts import Rounds

        task, paper = self._task, PaperForm.checked(self.names, self.columns, self.caption)
        if task.test_axes and paper.columns:
            # A column can name a test that only another preset has.
            grids = grid, *(Grid.of(_of_cells(each), task=task) for each in self.presets.values())
            tests = [str(test) for each in grids for test in each.values(task.test_axes[0])]
            task.check_columns(paper.columns, list(dict.fromkeys(tests)))
        arms = {
            str(arm): ", ".join(f"{k}={v}" for k, v in grid.links.get(("arm", arm), {}).items())
            for arm in grid.axes.get("arm", ())
        }
        heading = heading_of(
            task,
            study=self.name,
            preset=preset,
            question=self.question,
            baseline=self._baseline(),
            claims=check_claims(self.claims, task),
            ablation=self._ablation(preset, overrides)[0] if self._is_ablation else None,
            meanings={"arm": {arm: f"{e or 'No change'}." for arm, e in arms.items()}},
            paper=paper,
        )
        if until_resolved is not None:
            heading = replace(heading, rounds=Rounds.of(grid, until_resolved, heading.watched))
        declared: Heading = task.declared(heading, grid, self.published, goal)
        return declared


def _calling_file() -> Path | None:
    """The file of the code that is making a `Study`. A notebook has none."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    file = frame and frame.f_globals.get("__file__")
    return Path(file).absolute() if file else None


def _of_cells(layer: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in layer.items() if not is_search_key(key)}
