"""The regret of fsray's search against Optuna's default TPE: python -m benchmarks.search_regret DIR

DIR holds `lcbench/` of slds-lmu/yahpo_data, and as `opda/` the `*_tuning.results.jsonl` files of
nicholaslourie/opda. It needs onnxruntime.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import optuna

from benchmarks.learning_curves import IMAGENET_SPACE, MULTINLI_SPACE, LCBench, Point, RealRuns
from fsray import Search, Study
from fsray.results.record_files import read_record

Problem = LCBench | RealRuns
_BUDGET, _TPE_BUDGETS = 12, (12, 24, 48)


def problem_of(name: str, folder: Path) -> Problem:
    if name == "lcbench":
        return LCBench(folder / "lcbench")
    if name == "imagenet":
        return RealRuns(folder / "opda", IMAGENET_SPACE, ("alexnet", "convnext-tiny"))
    return RealRuns(folder / "opda", MULTINLI_SPACE, ("deberta-base", "deberta-v3-base"))


def train(name: str, folder: str, task: str, seed: int, **point: Any) -> Iterator[dict[str, float]]:
    """`val` is noisy, and `accuracy` is not."""
    problem = problem_of(name, Path(folder))
    noise = random.Random(f"{task} {seed} {sorted(point.items())}")
    spread = problem.noise / 2**0.5
    of_trial = noise.gauss(0, spread)
    for value in problem.curves(task, [point])[0].tolist():
        yield {"val": value + of_trial + noise.gauss(0, spread), "accuracy": value}


def by_fsray(name: str, folder: Path, tasks: list[str], **options: Any) -> list[Point]:
    """The best point of each task, from one study with a search for each."""
    search = Search(problem_of(name, folder).space, trials=_BUDGET, metric="val", **options)
    settings, axes = {"name": name, "folder": str(folder)}, {"task": tasks}
    study = Study(
        "regret", function=train, metric="accuracy", settings=settings, axes=axes, search=search
    )
    with tempfile.TemporaryDirectory(prefix="fsray-bench-") as out:
        searches = read_record(study.run(out=out, in_process=True, progress=False).folder).searches
    assert all(sum(len(e.curve) for e in each.trials) <= 9 * _BUDGET for each in searches)
    return [each.best.point for each in searches if each.best]


def by_tpe(name: str, folder: Path, task: str, seed: int) -> list[Point]:
    """The best point after each budget."""
    space = problem_of(name, folder).space

    def objective(trial: optuna.Trial) -> float:
        point = {
            key: trial.suggest_int(key, each.low, int(each.high), log=each.log)
            if isinstance(each.low, int)
            else trial.suggest_float(key, each.low, each.high, log=each.log)
            for key, each in space.items()
        }
        return list(train(name, str(folder), task, seed, **point))[-1]["val"]

    sampler = optuna.samplers.TPESampler(seed=random.Random(f"{task} {seed}").getrandbits(31))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(objective, n_trials=max(_TPE_BUDGETS))
    trials = study.get_trials(deepcopy=False)
    return [max(trials[:size], key=lambda e: e.values[0]).params for size in _TPE_BUDGETS]


def regrets(name: str, folder: Path, tasks: list[str], seed: int, sampler: str) -> dict[str, float]:
    """Of one repeat, averaged over the tasks."""
    problem, half = problem_of(name, folder), len(tasks) // 2
    pools = [tasks[:half], tasks[half:]] if half >= 8 else [tasks]
    options = {"seed": seed, "sampler": sampler}
    found = {
        "fsray, 12, alone": [by_fsray(name, folder, tasks, share=False, **options)],
        "fsray, 12, pooled": [by_fsray(name, folder, each, **options) for each in pools],
    }
    points = {side: [point for each in parts for point in each] for side, parts in found.items()}
    of_tpe = zip(*(by_tpe(name, folder, task, seed) for task in tasks), strict=True)
    points |= {f"TPE, {size}": list(e) for size, e in zip(_TPE_BUDGETS, of_tpe, strict=True)}
    best = list(map(problem.best, tasks))
    return {
        side: fmean(
            top - problem.curves(task, [point])[0, -1]
            for task, point, top in zip(tasks, own, best, strict=True)
        )
        for side, own in points.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_regret", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--problems", nargs="+", default=["lcbench", "imagenet", "multinli"])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--sampler", default="tpe")
    parser.add_argument("--design-half", action="store_true", help="LCBench's other 17 tasks")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    folder = options.folder.absolute()
    for name in options.problems:
        tasks = problem_of(name, folder).tasks()
        tasks = tasks[0 if options.design_half else 1 :: 2] if name == "lcbench" else tasks
        sides, start = defaultdict(list), time.perf_counter()
        for seed in range(1000, 1000 + options.repeats):
            for side, regret in regrets(name, folder, tasks, seed, options.sampler).items():
                sides[side].append(regret)
        print(f"{name}: {len(tasks)} tasks, {time.perf_counter() - start:.0f} s")
        for side, values in sides.items():
            error = stdev(values) / len(values) ** 0.5 if values[1:] else float("nan")
            print(f"| {side} | {fmean(values):.2f} ± {error:.2f} |", flush=True)


if __name__ == "__main__":
    main()
