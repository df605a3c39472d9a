"""`fsray predict` beside scikit-learn on the same features, and its memory for many new images.

python -m benchmarks.own_images --data data    # needs eurosat and isic
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.preprocessing import normalize

import fsray
from benchmarks.data_scale import measure, write_images
from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.fewshot.planning.cell import cells_of
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.fewshot.stages.features import load_features
from fsray.study.grid import Grid
from fsray.study.places import Places
from fsray.study.plan import make_plan

RESNET = "timm:resnet18.a1_in1k"
LABELS_A_CLASS = 20
Row = tuple[str, str]


def features_of(
    folder: Path, size: int, out: Path
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    places = Places.of(None, out, None)
    places.create()
    settings = {"source": "none", "pool": "all", "method": "centroid", "episodes": 1, "queries": 1}
    grid = Grid.of(settings, {"target": str(folder), "backbone": RESNET, "image_size": size})
    plan = make_plan(
        grid, {}, FewShotPlanner.at(places, lambda *_: None, download=True), places.store
    )
    run_here(Schedule(plan.pending), places.store, "cpu", lambda: None)
    stored = places.store.get(cells_of(plan)[0].node.parents["features"].key)
    features, pool = load_features(stored.folder, torch.device("cpu"))
    return features.numpy(), pool.labels


def few_labels(data: Path, out: Path) -> Iterator[Row]:
    labelled, new, random = out / "labelled", out / "new", np.random.RandomState(0)
    files = sorted((data / "eurosat").rglob("*.jpg"))
    for name in sorted({file.parent.name for file in files}):
        own = [file for file in files if file.parent.name == name]
        for file, place in zip(own, random.permutation(len(own)), strict=True):
            folder = (labelled if place < LABELS_A_CLASS else new) / name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    frame = fsray.predict(
        new, support=labelled, backbone=RESNET, method="logistic", out=out, progress=False
    )
    right = frame["label"] == frame["path"].str.split("/").str[0]
    yield f"`eurosat`, {len(frame):,} new images: fsray's `logistic`", f"{right.mean():.1%}"
    (support, labels), (query, truth) = (features_of(each, 224, out) for each in (labelled, new))
    for words, scaled in (("unit", normalize), ("raw", np.asarray)):
        model = LogisticRegression(max_iter=5000).fit(scaled(support), labels)
        yield f"scikit-learn on {words} features", f"{model.score(scaled(query), truth):.1%}"


def unequal_classes(data: Path, out: Path) -> Iterator[Row]:
    isic = data / "isic"
    one = next(isic.rglob("*.jpg"))
    frame = fsray.predict(
        one, support=isic, backbone=RESNET, image_size=70, out=out, progress=False
    )
    balanced = frame.attrs["cross_validated"]["balanced_accuracy"]
    yield "`isic`, balanced accuracy: fsray's default head", f"{balanced:.1f}%"
    features, labels = features_of(isic, 70, out)
    model = LogisticRegression(class_weight="balanced", max_iter=5000)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for words, scaled in (("unit", normalize), ("raw", np.asarray)):
        scores = cross_val_score(
            model, scaled(features), labels, cv=folds, scoring="balanced_accuracy"
        )
        yield f"scikit-learn on {words} features", f"{scores.mean():.1%}"


def memory(_: Path, out: Path) -> Iterator[Row]:
    write_images(labelled := out / "few", 500)
    for count in (10_000, 100_000):
        write_images(new := out / str(count), count)
        options = "--backbone", "conv4", "--image-size", 32, "--method", "cosine", "--csv"
        places = "--support", labelled, "--out", out / f"out{count}"
        *_others, peak = measure("-m", "fsray", "predict", new, *places, *options)
        yield f"Peak private memory for {count:,} new images", f"{peak:.2f} GB"


def main() -> None:
    parts = {each.__name__: each for each in (few_labels, unequal_classes, memory)}
    parser = argparse.ArgumentParser("python -m benchmarks.own_images", description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    print("| Work | Measured |\n|---|--:|")
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as out:
            for work, figure in parts[name](options.data.absolute(), Path(out)):
                print(f"| {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
