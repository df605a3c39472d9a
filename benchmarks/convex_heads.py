"""Nearest centroid, cosine and logistic regression, against easyfsl's and scikit-learn's."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from easyfsl.methods import FewShotClassifier, PrototypicalNetworks, SimpleShot
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.episode_sample import EpisodeSample
from benchmarks.episodes import FROZEN, FROZEN_STORE
from benchmarks.rows import Row, Target
from fsray.fewshot.stages.evaluate import Evaluation
from fsray.fewshot.stages.features import load_features

Classify = Callable[[Tensor, Tensor, Tensor], Tensor]
_ROUNDS = 3


def _easyfsl(model: FewShotClassifier, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    model.process_support_set(support, labels)
    scores: Tensor = model(query)
    return scores


def _scikit_learn(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    model = LogisticRegression(max_iter=1000).fit(support.numpy(), labels.numpy())
    return torch.from_numpy(model.decision_function(query.numpy()))


def run(bench: Bench) -> Iterator[Row]:
    peers: dict[str, tuple[str, Classify]] = {
        "centroid": ("easyfsl's PrototypicalNetworks", partial(_easyfsl, PrototypicalNetworks())),
        "cosine": ("easyfsl's SimpleShot", partial(_easyfsl, SimpleShot())),
        "logistic": ("scikit-learn's LogisticRegression", _scikit_learn),
    }
    for method, peer in peers.items():
        for shots in (1, 5, 20, 50):
            yield _compare(bench.apart(FROZEN_STORE), method, shots, *peer)


@torch.no_grad()
def _compare(bench: Bench, method: str, shots: int, peer: str, classify: Classify) -> Row:
    cell = bench.cell(FROZEN, {"method": method, "shots": shots})
    assert isinstance(cell.node.stage, Evaluation)
    predictor = cell.node.stage.predictor(bench.job(cell.node))
    sample = EpisodeSample.of(bench, cell, 100 if method == "logistic" else len(predictor.episodes))
    features, _ = load_features(bench.finish(cell.node.parents["features"]).folder, bench.device)
    features = F.normalize(features) if method == "logistic" else features
    support, query = map(torch.from_numpy, (sample.episodes.support, sample.episodes.query))
    labels = torch.from_numpy(sample.episodes.support_labels)

    def together() -> list[Tensor]:
        return list(map(predictor.logits, predictor.episodes.chunks(predictor.chunk_size)))

    def in_turn() -> list[Tensor]:
        return [
            classify(features.index_select(0, own), labels, features.index_select(0, asked))
            for own, asked in zip(support, query, strict=True)
        ]

    def loop_with(threads: int | None) -> tuple[float, list[Tensor]]:
        with threadpool_limits(threads):
            return bench.time(in_turn)

    seconds = min(bench.time(together)[0] for _ in range(_ROUNDS))
    # Such small problems can be slower on several threads, so the loop gets its better count.
    loops = [loop_with(threads) for threads in (1, None) for _ in range(_ROUNDS)]
    return Row(
        f"{len(predictor.episodes)} episodes of `{method}`, {shots}-shot",
        seconds,
        Target("speedup", 10),
        peer,
        min(each for each, _ in loops) * sample.scale,
        f"Both given the drawn episodes; the peer on {len(support)}. Each side's best of {_ROUNDS}",
        sample.check(torch.stack(loops[0][1])),
    )
