"""What an evaluation keeps of its queries, and the scores that come from that."""

import numpy as np
import pytest
import torch
from helpers import BRIEF, CPU, TINY, run_without_ray, stop_halfway, write_classes
from scipy.special import softmax
from sklearn.metrics import recall_score, roc_auc_score

from fsray import register
from fsray.engine.execute import Order, execute
from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.errors import StageError
from fsray.fewshot.data.scoring import auroc, pooled_scores
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.methods.loops import predicting
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.fewshot.results.accuracies import read_accuracies, read_scores
from fsray.fewshot.results.predictions import (
    LOGITS_FILE,
    read_logits,
    read_metric,
    read_predictions,
)
from fsray.fewshot.stages import evaluate, job
from fsray.store.store import Store
from fsray.study.grid import Grid
from fsray.study.plan import make_plan

KINDS = {
    "fixed": {},
    "variable": {"ways": "variable", "shots": "variable", "method": "adam_head"},
    "uneven": {"dirichlet": 0.5},
    "all classes": {"ways": "all", "queries": 15, "method": "tim"},
    "folds": {"ways": "all", "shots": "all"},
}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Eight classes of different sizes."""
    data = tmp_path_factory.mktemp("uneven")
    for label, folder in enumerate(sorted(write_classes(data / "novel", 8, 20).iterdir())):
        for file in sorted(folder.iterdir())[:label]:
            file.unlink()
    return data


def plan_of(data, store, settings=(), named=()):
    planner = FewShotPlanner(data, Workspace(store / "cache"), download=False)
    planner.expect(named, ())
    grid = Grid.of(TINY, BRIEF, {"source": "none", "pool": "all"}, dict(settings))
    return make_plan(grid, {}, planner, Store(store))


def folders_of(data, store, settings=(), named=()):
    """Of the one cell's metrics, and then of its evaluation."""
    plan = plan_of(data, store, settings, named)
    plan.prepare(Store(store))
    run_here(Schedule(plan.pending), Store(store), "cpu", lambda: None)
    return [Store(store).get(each.key).folder for each in plan.cells[0].ends]


def reference_auroc(logits, labels):
    shares, classes = softmax(logits.astype(float), axis=1), np.unique(labels)
    if len(classes) < 2:
        return np.nan
    return 100 * np.mean([roc_auc_score(labels == way, shares[:, way]) for way in classes])


def reference_worst(logits, labels):
    said = logits.argmax(axis=1)
    return 100 * recall_score(labels, said, labels=np.unique(labels), average=None).min()


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_give_the_stored_scores(kind, uneven, tmp_path):
    @register.metric
    def again(logits, labels):
        return 100 * (logits.argmax(axis=1) == labels).mean()

    metric, folder = folders_of(uneven, tmp_path, KINDS[kind])
    episodes, scores = read_logits(folder), read_scores(folder)
    assert read_metric(metric)["again"] == pytest.approx(read_accuracies(folder), abs=1e-12)
    if kind == "variable":
        assert len({logits.shape[1] for logits, _ in episodes}) > 1
        assert all(set(labels) == set(range(each.shape[1])) for each, labels in episodes)
    if kind == "folds":
        influences = read_metric(metric)["influence:again"], scores["influence:accuracy"]
        np.testing.assert_allclose(*influences, atol=0.2)
        episodes = [tuple(map(np.concatenate, zip(*episodes, strict=True)))] * len(episodes)
    for name, reference in (("auroc", reference_auroc), ("worst_class_accuracy", reference_worst)):
        np.testing.assert_allclose(scores[name], [reference(*each) for each in episodes])


@pytest.mark.parametrize("kind", KINDS)
def test_each_prediction_has_its_image(kind, uneven, tmp_path):
    (folder,) = folders_of(uneven, tmp_path, KINDS[kind])
    (cell,) = plan_of(uneven, tmp_path, KINDS[kind]).cells
    frame = read_predictions(folder)
    is_right = frame["predicted"] == cell.datasets.target.dataset.labels[frame["image"]]
    shares = is_right.mean() if kind == "folds" else is_right.groupby(frame["episode"]).mean()
    np.testing.assert_allclose(read_accuracies(folder), 100 * shares)
    assert not frame.duplicated(["episode", "image"]).any()


def test_auroc_counts_pairs_and_a_tie_as_half():
    random = np.random.RandomState(0)
    logits = random.randint(3, size=(20, 12, 4)).astype(float)
    logits[..., 3] = -np.inf
    labels = random.randint(4, size=(20, 12))
    for found, shares, own in zip(
        auroc(logits, labels), softmax(logits, axis=2), labels, strict=True
    ):
        by_class = [
            np.mean(
                [(a > b) + (a == b) / 2 for a in shares[own == c, c] for b in shares[own != c, c]]
            )
            for c in set(own)
        ]
        assert found == pytest.approx(100 * np.mean(by_class))
    assert np.isnan(auroc(logits[0], np.zeros(12, int)))


def test_a_folds_influence_on_a_mean_is_its_own_mean_less_that_of_all():
    folds = [(np.full((4, 1), value), np.zeros(4, int)) for value in (1.0, 2.0, 6.0)]
    scores = pooled_scores("mean", lambda logits, _: logits.mean(), folds)
    assert scores["mean"].tolist() == [3, 3, 3]
    assert scores["influence:mean"].tolist() == [-2, -1, 3]


@pytest.mark.parametrize(("gap", "size"), [(1e-12, 8), (0.5, 4)])
def test_no_logit_is_rounded(gap, size, uneven, tmp_path):
    @register.head
    def close(support, labels, query):
        return torch.tensor([1, 1 + gap, -torch.inf], dtype=torch.float64).expand(len(query), 3)

    (folder,) = folders_of(uneven, tmp_path, {"method": "close"})
    for logits, _ in read_logits(folder):
        assert (logits.tolist(), logits.itemsize) == ([[1, 1 + gap, -np.inf]] * 12, size)


def test_an_evaluation_that_resumes_keeps_the_same_logits(data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(predicting.Scene, "episodes_within", lambda *_: 3)
    (cell,) = run_without_ray(data, tmp_path, {"source": "none"}).cells
    store, order = Store(tmp_path), Order.of(cell.node)
    whole = store.get(order.key).manifest.checksums
    store.withdraw(order.key)
    with pytest.raises(KeyboardInterrupt):
        execute(order, store, CPU, progress=stop_halfway)
    shares = []
    assert execute(order, store, CPU, progress=shares.append).manifest.checksums == whole
    assert shares == [0, 1]


def test_very_many_logits_are_kept_only_for_a_study_that_needs_them(uneven, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "MOST_LOGITS", 100)
    (short,) = folders_of(uneven, tmp_path)
    assert not (short / LOGITS_FILE).exists()
    assert not plan_of(uneven, tmp_path, named=["accuracy", "worst_class_accuracy"]).pending
    pending = plan_of(uneven, tmp_path, named=["auroc"]).pending
    assert [each.stage.kind for each in pending.values()] == ["evaluate"]
    (whole,) = folders_of(uneven, tmp_path, named=["auroc"])
    assert read_scores(whole).keys() - read_scores(short).keys() == {"auroc"}
    assert read_accuracies(whole).tolist() == read_accuracies(short).tolist()
    np.testing.assert_allclose(read_predictions(whole), read_predictions(short), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda logits: logits[99], r"fails on episode 0: IndexError: .*test_predictions.py, line"),
        (lambda _: np.nan, "must give a finite number, and gives nan on episode 0"),
        (lambda logits: logits[0], "must give a finite number, and gives a ndarray on episode 0"),
        (lambda _: None, "must give a finite number, and gives a NoneType"),
    ],
)
def test_a_faulty_metric_is_named_and_loses_no_evaluation(body, words, uneven, tmp_path):
    register.metric("faulty")(lambda logits, labels: body(logits))
    with pytest.raises(StageError, match=f"The metric 'faulty' {words}"):
        folders_of(uneven, tmp_path)
    assert [each.stage.kind for each in plan_of(uneven, tmp_path).pending.values()] == ["metric"]
