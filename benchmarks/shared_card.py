"""Several small trainings on one device at once, against one after another."""

import multiprocessing
from dataclasses import replace
from multiprocessing.synchronize import Barrier

import torch

from benchmarks.bench import Bench, Settings
from benchmarks.rows import Check, Row
from fsray.store.manifest import Manifest

_LOSS_TOLERANCE = 1e-3
_barrier: Barrier


def compare(bench: Bench, settings: Settings, trials: int) -> Row:
    context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
    jobs = [(replace(bench, sharing=trials), settings, seed) for seed in range(trials)]
    bench.finish(bench.base_training(bench.cell(settings)).parents["images"])
    with context.Pool(trials, _join, [context.Barrier(trials)]) as pool:
        alone, together = zip(*pool.imap_unordered(_train, jobs), strict=True)
    apart = max(
        abs(first.curves["train_loss"][-1] / second.curves["train_loss"][-1] - 1)
        for first, second in zip(alone, together, strict=True)
    )
    return Row(
        f"{trials} small base trainings on the device at once",
        max(each.seconds for each in together),
        against="one after another",
        against_seconds=sum(each.seconds for each in alone),
        sample="The stages' own seconds: the slowest's, and their sum",
        check=Check(apart <= _LOSS_TOLERANCE, f"last losses {apart:.1e} apart"),
    )


def _join(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier
    torch.set_num_threads(1)  # as a trial has by default


def _train(job: tuple[Bench, Settings, int]) -> tuple[Manifest, Manifest]:
    """Alone when its turn comes, and then with all the others."""
    bench, settings, seed = job
    bench.time_stage(bench.base_training(bench.cell(settings, {"seed": seed, "train.epochs": 1})))
    node = bench.base_training(bench.cell(settings, {"seed": seed}))
    for turn in range(bench.sharing):
        _barrier.wait()
        if turn == seed:
            alone = bench.time_stage(node)[1].manifest
    _barrier.wait()
    return alone, bench.time_stage(node)[1].manifest
