"""What fsray costs besides the stages: scheduling, tracking, planning and starting."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench
from benchmarks.command import manifests, time_fsray, time_study
from benchmarks.rows import Check, Row, Target
from fsray.cli.study_files import load_study
from fsray.host.allocation import allowed_cpus
from fsray.running.tracked import load_runs

# 200 cells for each seed, whose stages take next to no time.
TINY = {
    **{"source": "digits", "target": "glyphs_faded", "model.width": 4, "train.epochs": 1},
    **{"norm": ["bn", "fn"], "method": ["baseline", "adabn"], "adabn.epochs": 1},
    **{"ways": range(2, 7), "shots": range(1, 11), "queries": 2, "episodes": 2, "head.epochs": 1},
}
# With the 4 norms and 5 methods that the study has.
LARGE = {"target": ["digits", "glyphs_faded"], "ways": range(2, 7), "shots": range(1, 6)}
LARGE |= {"source": "glyphs_printed", "seed": range(20)}
_BLOCK = 200
_NOISE = 1.25
_ROUNDS = 3


def run(bench: Bench) -> Iterator[Row]:
    few, many = bench.scratch / "200", bench.scratch / "2000"
    for_few, for_many = _overhead(few, seeds=1), _overhead(many, seeds=10)
    ends = [each.finished_at for each in manifests(many) if each.kind == "evaluate"]
    early, late = ((ends[at + _BLOCK] - ends[at]) / _BLOCK for at in (_BLOCK, -_BLOCK - 1))
    runs = len(load_runs("ablation_affines", out=many))
    yield Row(
        "Scheduling and tracking, for each of 2,000 tiny cells",
        for_many,
        Target("seconds", 0.1),
        "each of 200 cells",
        for_few,
        "The whole command with its report, less its stages' seconds over the workers",
        Check(
            runs == len(ends) and late <= _NOISE * early,
            f"{runs:,} MLflow runs. The second {_BLOCK} cells came {1000 * early:.0f} ms apart, "
            f"and the last {1000 * late:.0f} ms",
        ),
    )

    study, empty = load_study("ablation_affines"), bench.scratch / "empty"
    study.plan(out=empty)  # for the imports
    seconds, plan = bench.time(lambda: study.plan(set=LARGE, out=empty))
    yield Row(
        f"Planning {plan['cells']:,} cells",
        seconds,
        Target("seconds", 5),
        sample="`Study.plan` on an empty store, with 20 seeds. The command, which imports torch, "
        f"takes {time_study(LARGE, empty, '--plan')[0]:.1f} s",
    )

    typical = f"The median of {_ROUNDS}"
    helps = [time_fsray("--help")[0] for _ in range(_ROUNDS)]
    yield Row("`fsray --help`", median(helps), Target("seconds", 0.5), sample=typical)
    reruns = [time_study(TINY | {"seed": 0}, few) for _ in range(_ROUNDS)]
    computed = sum(n["computed"] for _, each in reruns for n in each["stages"].values())
    yield Row(
        "A finished study of 200 cells, run again",
        median(seconds for seconds, _ in reruns),
        Target("seconds", 5),
        sample=typical,
        check=Check(not computed, f"{computed} stages computed"),
    )


def _overhead(out: Path, seeds: int) -> float:
    """Seconds for each cell."""
    seconds, summary = time_study(TINY | {"seed": range(seeds)}, out)
    compute = sum(each.seconds for each in manifests(out))
    return (seconds - compute / allowed_cpus()) / int(summary["cells"]["finished"])
