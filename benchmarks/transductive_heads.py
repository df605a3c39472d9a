"""TIM, LaplacianShot and PT-MAP, against easyfsl's, which take an episode at a time.

easyfsl departs from the papers in a few formulas. Those are replaced here, at no more cost, so that
both sides compute the same and their accuracies can be compared.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from easyfsl.methods import PTMAP, TIM, FewShotClassifier, LaplacianShot
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.episode_sample import EpisodeSample
from benchmarks.episodes import FROZEN, FROZEN_STORE
from benchmarks.rows import Row, Target
from fsray.fewshot.stages.evaluate import Evaluation
from fsray.fewshot.stages.features import load_features

_SAMPLED = {"tim": 20, "laplacianshot": 600, "pt_map": 60}
_TARGETS = {"tim": 20, "laplacianshot": 10, "pt_map": 10}


class _Tim(TIM):  # type: ignore[misc]
    def cosine_distance_to_prototypes(self, samples: Tensor) -> Tensor:
        """The paper's is Euclidean, to weights that are not rescaled."""
        logits: Tensor = samples @ self.prototypes.T - self.prototypes.square().sum(dim=1) / 2
        return logits


class _LaplacianShot(LaplacianShot):  # type: ignore[misc]
    prototypes: Tensor

    def rectify_prototypes(self, query_features: Tensor) -> None:
        """As the authors' code has it, which also keeps the queries shifted."""
        query_features += self.support_features.mean(dim=0) - query_features.mean(dim=0)
        images = torch.cat([self.support_features, query_features])
        cosines = self.cosine_distance_to_prototypes(images)
        chosen = F.one_hot(cosines.argmax(dim=1), len(self.prototypes))
        self.prototypes = ((10 * cosines).softmax(dim=1) * chosen / chosen.sum(dim=0)).T @ images


class _PtMap(PTMAP):  # type: ignore[misc]
    def compute_features(self, images: Tensor) -> Tensor:
        """The support set and the queries each come by themselves, and are each centred."""
        roots = F.normalize((images + 1e-6).sqrt())
        return F.normalize(roots - roots.mean(dim=0))


def _peer(method: str) -> FewShotClassifier:
    if method == "tim":
        return _Tim(
            fine_tuning_steps=1000,
            cross_entropy_weight=0.1,
            temperature=15,
            feature_normalization=2,
        )
    return _LaplacianShot() if method == "laplacianshot" else _PtMap(fine_tuning_steps=20)


def run(bench: Bench) -> Iterator[Row]:
    for method in _TARGETS:
        for shots in (1, 5):
            yield _compare(bench.apart(FROZEN_STORE), method, shots)


@torch.no_grad()
def _compare(bench: Bench, method: str, shots: int) -> Row:
    cell = bench.cell(FROZEN, {"method": method, "shots": shots})
    assert isinstance(cell.node.stage, Evaluation)
    predictor = cell.node.stage.predictor(bench.job(cell.node))
    sample, peer = EpisodeSample.of(bench, cell, _SAMPLED[method]), _peer(method)
    features, _ = load_features(bench.finish(cell.node.parents["features"]).folder, bench.device)
    labels = torch.from_numpy(sample.episodes.support_labels)

    def together() -> list[Tensor]:
        return list(map(predictor.logits, predictor.episodes.chunks(predictor.chunk_size)))

    def of_episode(support: Tensor, query: Tensor) -> Tensor:
        images = features[torch.cat([support, query])]
        if method == "laplacianshot":  # with fixed weights, it centres on the episode
            images = F.normalize(images - images.mean(dim=0))
        peer.process_support_set(images[: len(support)], labels)
        scores: Tensor = peer(images[len(support) :])
        return scores

    rounds = 3 if method == "laplacianshot" else 1
    positions = [
        torch.from_numpy(each) for each in (sample.episodes.support, sample.episodes.query)
    ]
    loops = [bench.time(lambda: list(map(of_episode, *positions))) for _ in range(rounds)]
    return Row(
        f"{len(predictor.episodes)} episodes of `{method}`, {shots}-shot",
        min(bench.time(together)[0] for _ in range(rounds)),
        Target("speedup", _TARGETS[method]),
        "easyfsl's",
        min(seconds for seconds, _ in loops) * sample.scale,
        f"Both given the drawn episodes; the peer on {_SAMPLED[method]}",
        sample.check(torch.stack(loops[0][1])),
    )
