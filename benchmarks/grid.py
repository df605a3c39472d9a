"""A whole study: against plain Ray Tune, against its own stages' compute, and its estimate."""

from collections.abc import Iterator, Sequence

from benchmarks import plain_tune
from benchmarks.bench import Bench
from benchmarks.command import manifests, time_study
from benchmarks.episode_sample import EpisodeSample
from benchmarks.episodes import AS_THE_LOOP
from benchmarks.plain_loops import frozen_episode
from benchmarks.rows import Check, Row, Target
from fsray.fewshot.planning.cell import FewShotCell
from fsray.presets import SMALL

# With the small preset, a study of about 10 minutes on 2 cores.
METHODS, TARGETS, SHOTS = ["baseline", "adabn"], ["eurosat", "crop_diseases"], [1, 5, 20]
AXES: dict[str, Sequence[object]] = {
    **{"norm": ["bn", "fn"], "method": METHODS, "target": TARGETS},
    **{"shots": SHOTS, "seed": [0, 1]},
}
_ESTIMATE_TOLERANCE = 0.3
_CHECKED_EPISODES = 3


def run(bench: Bench) -> Iterator[Row]:
    bench = bench.apart("grid")
    out, options = bench.scratch, ("--preset", "small", "--data", bench.data)
    settings = {**AXES, **AS_THE_LOOP, "precision": "fp32"}  # as the other side
    estimating, plan = time_study(settings, out / "plan", *options, "--plan", "--estimate")
    seconds, _ = time_study(settings, out, *options)
    stages, estimate = manifests(out), plan["estimate"]
    workers, compute = estimate["workers"], sum(each.seconds for each in stages)

    # One cell for each method and shot count. Norm and seed change no cost.
    sample = [
        bench.cell(SMALL, AS_THE_LOOP, {"method": method, "shots": shots, "target": TARGETS[n % 2]})
        for n, (method, shots) in enumerate((m, k) for m in METHODS for k in SHOTS)
    ]
    checks = [_same_accuracy(bench, cell) for cell in sample]
    yield Row(
        f"A grid of {plan['cells']} cells, from an empty folder",
        seconds,
        Target("speedup", 30),
        "plain Ray Tune, a trial a cell",
        plain_tune.seconds_for(sample, workers, out / "plain") * plan["cells"] / len(sample),
        f"fsray whole. Tune on {len(sample)} cells with {plain_tune.SAMPLE}, scaled",
        Check(all(each.passed for each in checks), "; ".join(each.text for each in checks)),
    )
    yield Row(
        "The same",
        seconds,
        Target("overhead", 1.15),
        f"its {len(stages)} stages' seconds over {workers} workers",
        compute / workers,
    )

    in_trials = sum(each.seconds for each in stages if each.parents)
    size = sum(each.size for each in bench.store.files.list(""))
    errors = {
        "device-hours": estimate["device_hours"] * 3600 / in_trials - 1,
        "disk": estimate["disk_bytes"] / size - 1,
    }
    yield Row(
        "Its `--plan --estimate`",
        estimating,
        sample=f"Really {in_trials / 3600:.3f} device-hours and {size / 1e6:.0f} MB",
        check=Check(
            max(map(abs, errors.values())) <= _ESTIMATE_TOLERANCE,
            ", ".join(f"{name} off by {error:+.0%}" for name, error in errors.items()),
        ),
    )


def _same_accuracy(bench: Bench, cell: FewShotCell) -> Check:
    """Of the trial's episode loop, given fsray's weights and draws."""
    sample, experiment = EpisodeSample.of(bench, cell, _CHECKED_EPISODES), cell.experiment
    encoder = bench.encoder(cell, cell.node.parents["features"].parents["encoder"])
    images = sample.load_images()
    return sample.time_loop(
        lambda n, labels, start: frozen_episode(encoder, images[n], labels, start, experiment.head),
        encoder.feature_size(experiment.image_size),
    )[1]
