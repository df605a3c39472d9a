"""With fixed weights, an interval must hold for other images of the same kind."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY
from synthetic import make_record, stage, verdict_line

from fsray import Claim, Study, export_encoder
from fsray.fewshot.data.sampling import EpisodePool, EpisodeSampler
from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.results.cell import FewShotResult, TargetImages
from fsray.fewshot.results.image_sampling import image_noise, new_images_interval
from fsray.report import answer
from fsray.results.record_files import read_record

ARM, BASELINE = {"method": "cosine"}, {"method": "baseline"}
CLASSES, WAYS, QUERIES = 4, 3, 4


def sample_of_images(random, size, group_size=1):
    """Each image has its own gain for one arm, which its group mostly shares. The mean is 0."""
    labels = np.arange(CLASSES).repeat(size)
    groups = np.arange(len(labels)) // group_size
    gains = 0.8 * random.randn(groups.max() + 1)[groups] + 0.6 * random.randn(len(labels))
    return TargetImages(labels.tolist(), groups.tolist() if group_size > 1 else None), gains


def cells_on(images, gains, random, episodes=150, seeds=3):
    groups = images.groups and np.array(images.groups)
    pool, cells = EpisodePool.of(np.array(images.labels), groups, "all"), []
    for seed in range(seeds):
        size = {"ways": WAYS, "shots": 1, "queries": QUERIES, "episodes": episodes, "seed": seed}
        drawn = (sampler := EpisodeSampler(**size, min_class_size=0)).draw(pool)
        shared = 60 + 5 * random.randn(episodes)
        gained = gains[drawn.query].mean(axis=1) + 0.2 * gains[drawn.support].mean(axis=1)
        for arm, accuracies in ((BASELINE, shared), (ARM, shared + gained)):
            axes = arm | {"target": "scans", "shots": 1, "seed": seed}
            made = {
                "settings": {"sampler": dict(sampler)},
                "facts": {"episodes_digest": drawn.digest},
            }
            stages = [
                stage("weights", settings={}),
                stage("images"),
                stage("evaluate", *axes.values(), **made),
            ]
            experiment = experiment_from(size | axes | {"pool": "all"})
            noisy = accuracies + 0.1 * random.randn(episodes)
            cells.append(
                FewShotResult(
                    axes,
                    flatten(experiment),
                    str(axes),
                    "finished",
                    "",
                    stages,
                    (),
                    noisy,
                    {},
                    images,
                )
            )
    return cells


def record_on(images, gains, random, **size):
    record = make_record(
        cells_on(images, gains, random, **size), [Claim("", ARM, BASELINE)], BASELINE
    )
    return replace(record, heading=replace(record.heading, targets={"images": images}))


@pytest.mark.parametrize(("size", "group_size"), [(8, 1), (30, 1), (48, 6)])
@pytest.mark.slow
def test_the_interval_covers_the_truth_and_that_of_the_seeds_does_not(size, group_size):
    random = np.random.RandomState(0)
    rows = [
        record_on(*sample_of_images(random, size, group_size), random, episodes=100).verdicts.loc[0]
        for _ in range(60)
    ]
    assert sum(row["p"] < 0.05 for row in rows) <= 6  # 3 by chance
    assert sum(row["these_images_p"] < 0.05 for row in rows) >= 20
    assert all(row["high"] >= row["these_images_high"] for row in rows)
    spread = np.std([row["difference"] for row in rows])
    assert np.median([row["high"] - row["difference"] for row in rows]) < 3 * spread


def test_a_weighted_contrast_has_the_image_variance_of_the_difference_that_it_comes_to():
    random = np.random.RandomState(0)
    cells = cells_on(*sample_of_images(random, 12), random, seeds=2)
    pairs = list(zip(cells[1::2], cells[::2], strict=True))
    both_ways = [*pairs, *(pair[::-1] for pair in pairs)]
    tripled = image_noise(both_ways, weights=[8, 8, 2, 2])["image_variance"]
    assert tripled == pytest.approx(9 * image_noise(pairs)["image_variance"])
    assert tripled > 0


def test_the_variance_is_that_of_a_plain_loop_over_images():
    random = np.random.RandomState(0)
    images, gains = sample_of_images(random, size := 12)
    cells = cells_on(images, gains, random, seeds=2)
    pairs = list(zip(cells[1::2], cells[::2], strict=True))
    labels, pulls = np.array(images.labels), []
    for one, other in pairs:
        sampler = EpisodeSampler(**one.stages[-1].settings["sampler"])
        drawn, differences = (
            sampler.draw(EpisodePool.of(labels, None, "all")),
            one.accuracies - other.accuracies,
        )
        for members, difference in zip(
            np.hstack([drawn.support, drawn.query]), differences, strict=True
        ):
            usual = np.isin(labels, labels[members]) * (1 + QUERIES) / size
            pulls.append(
                (difference - differences.mean()) * (np.isin(range(len(labels)), members) - usual)
            )
    pulls = np.array(pulls) / len(pulls) / (1 - (1 + QUERIES) / size) * np.sqrt(1 - 1 / size)
    variance = image_noise(pairs)["image_variance"]
    assert variance == pytest.approx(np.sum(pulls.sum(axis=0) ** 2) - np.sum(pulls**2))
    # A query is a quarter of its class's in an episode, and a support image counts a fifth.
    known = 1.2**2 * gains.reshape(CLASSES, -1).var(axis=1, ddof=1).mean() / len(labels)
    assert variance == pytest.approx(known, rel=0.3)


def test_one_scores_interval_is_as_wide_as_samples_of_images_differ():
    random, ends, scores = np.random.RandomState(0), [], []
    for _ in range(60):
        images, gains = sample_of_images(random, 20)
        cell = cells_on(images, 20 * gains, random, episodes=200, seeds=1)[1]
        ends.append(list(new_images_interval(cell, images).values()))
        scores.append(cell.metrics["accuracy"])
    low, high = np.transpose(ends)
    assert np.mean((low < 60) & (high > 60)) >= 0.9
    assert np.median(high - low) / 2 == pytest.approx(1.96 * np.std(scores), rel=0.25)
    assert cell.metrics["ci95"] < np.std(scores)


@pytest.mark.parametrize(("gain", "advice"), [(0.35, "fresh seeds"), (0.05, "Add images")])
def test_the_advice_names_the_noise_that_limits_a_claim(gain, advice):
    def record(seeds):
        return record_on(images, gains, np.random.RandomState(0), episodes=20, seeds=seeds)

    images, gains = sample_of_images(np.random.RandomState(0), 40)
    gains += gain - gains.mean()
    (step,) = answer.next_steps(record(2))
    assert advice in step
    is_settled = record(20).verdicts.at[0, "verdict"] == "supported"
    assert is_settled == (advice == "fresh seeds")


def test_where_episodes_take_whole_classes_a_bound_stands_in():
    random = np.random.RandomState(0)
    (row,) = record_on(*sample_of_images(random, 1 + QUERIES), random).verdicts.to_dict("records")
    assert row["high"] - row["low"] > 3 * (row["these_images_high"] - row["these_images_low"]) > 0


def test_a_study_of_fixed_weights_gives_both_intervals_and_keeps_them(data, tmp_path):
    trained = Study("trained", presets={"demo": TINY}).run(
        data=data, out=tmp_path, in_process=True, progress=False
    )
    export_encoder(trained.folder, weights := tmp_path / "encoder.safetensors")
    size = TINY | {"source": "none", "backbone": str(weights), "episodes": 40, "seed": [0, 1, 2]}
    results = Study(
        "fixed",
        presets={"demo": size},
        axes={"method": ["baseline", "cosine"]},
        baseline=BASELINE,
        claims=[Claim("", ARM, BASELINE)],
    ).run(data=data, out=tmp_path, in_process=True, progress=False, until_resolved=10)
    assert len(results.cells) == 6  # more seeds would not help
    (claim,), (row,) = results.claims.to_dict("records"), results.differences.to_dict("records")
    assert claim["high"] == pytest.approx(row["high"])
    assert claim["high"] >= claim["these_images_high"]
    assert "the test is for new images of the same kind" in verdict_line(claim)
    assert read_record(results.folder).verdicts.equals(results.claims)

    record = read_record(results.folder)
    without = replace(record, cells=[replace(e, images=None) for e in record.cells]).verdicts
    assert without.at[0, "high"] == pytest.approx(claim["these_images_high"])
    assert "these images only" in without.at[0, "remarks"]
