"""The statistics, tables, figures and report of a large study: python benchmarks/report_scale.py"""

import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fsray import Claim
from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.results.cell import FewShotResult
from fsray.fewshot.results.record import FewShotHeading, FewShotRecord
from fsray.results.folder import write_results
from fsray.settings import Value
from fsray.store.keys import key_of
from fsray.store.manifest import FORMAT, Manifest, Provenance, Work

AXES: dict[str, list[Value]] = {
    "norm": ["bn", "bn_gamma", "bn_beta", "fn"],
    "method": ["baseline", "fine_affine", "adabn", "adabn_fine_affine", "startup"],
    "target": [f"target{number}" for number in range(10)],
    "shots": [1, 5, 10, 20, 50],
    "seed": list(range(10)),
}
BASELINE: dict[str, Value] = {"norm": "bn", "method": "baseline"}
EPISODES, QUERIES, EPOCHS = 600, 75, 400
MOST_SECONDS, MOST_GIGABYTES = 30, 2


def manifest(kind: str, point: dict[str, Value], *axes: str) -> Manifest:
    flops = 10**12 * (1 + (kind == "evaluate") * AXES["method"].index(point["method"]))
    losses = (4 / np.sqrt(np.arange(1, EPOCHS + 1))).tolist() if kind == "pretrain" else []
    return Manifest(
        key=key_of([kind, *(point[axis] for axis in axes)]),
        kind=kind,
        code={kind: 1},
        settings=point,
        parents={},
        inputs={},
        seconds=flops / 10**11,
        finished_at=0,
        work=Work(flops=flops),
        provenance=Provenance(device="cpu", threads=1, sharing=1, libraries={}, commit="none"),
        facts={"episodes_digest": key_of([point["target"], point["shots"], point["seed"]])},
        curves={"train_loss": losses, "train_accuracy": losses},
        format=FORMAT,
        attempt="",
        checksums={},
    )


def made_up_record() -> FewShotRecord:
    def stages(point: dict[str, Value]) -> list[Manifest]:
        return [
            trained[point["norm"], point["seed"]],
            manifest("features", point, "norm", "method", "target", "seed"),
            manifest("evaluate", point, *AXES),
        ]

    random, cells = np.random.RandomState(0), []
    points = [dict(zip(AXES, each, strict=True)) for each in itertools.product(*AXES.values())]
    by_model = {(point["norm"], point["seed"]): point for point in points}
    trained = {model: manifest("pretrain", p, "norm", "seed") for model, p in by_model.items()}
    chains = {tuple(point.values()): stages(point) for point in points}
    for point in points:
        chance = 0.5 + 0.005 * int(point["shots"]) + 0.01 * (point["norm"] == "fn")
        correct = random.binomial(QUERIES, chance + 0.01 * random.randn(), EPISODES)
        own, baseline = (chains[tuple(each.values())] for each in (point, point | BASELINE))
        experiment, accuracies = experiment_from(point), 100 * correct / QUERIES
        cells.append(
            FewShotResult(
                point, flatten(experiment), own[-1].key, "finished", "", own, baseline, accuracies
            )
        )
    claims = [
        Claim(f"{norm} beats bn", {"norm": norm}, {"norm": "bn"}) for norm in AXES["norm"][1:]
    ]
    heading = FewShotHeading("large", "made_up", "", "", baseline=BASELINE, claims=claims)
    return FewShotRecord(heading, cells, summary={"cells": {"finished": len(cells)}})


def run(label: str, *arguments: object) -> bool:
    """Whether a whole command, its start included, keeps within the limits."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    if status:
        raise RuntimeError(f"{label} ended with status {status}")
    print(f"| {label} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {gigabytes:.2f} |")
    return seconds < MOST_SECONDS and gigabytes < MOST_GIGABYTES


def main() -> None:
    if len(sys.argv) > 1:
        gc.set_threshold(200_000)  # as fsray's commands do
        write_results(made_up_record(), Path(sys.argv[1]))
        return
    print("| Work | Seconds | CPU seconds | Peak memory, GB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        compare = ("-m", "fsray", "compare", "--by", "norm", "--baseline", "bn", "--json")
        within = [
            run("Making up the results, and writing every file", __file__, folder),
            run("`fsray report`", "-m", "fsray", "report", folder),
            run("`fsray compare cells.csv`", *compare, f"{folder}/cells.csv"),
            run("`fsray compare episodes.parquet`", *compare, f"{folder}/episodes.parquet"),
        ]
    sys.exit(0 if all(within) else f"Failed, or over {MOST_SECONDS} s or {MOST_GIGABYTES} GB.")


if __name__ == "__main__":
    main()
