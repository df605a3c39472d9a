"""A head: from an episode's support set to the logits of its queries."""

import copy
from typing import Any, ClassVar

from fsray.fewshot.data.sampling import EpisodeSampler
from fsray.fewshot.methods.loops.one_episode import one_at_a_time
from fsray.fewshot.methods.loops.predicting import (
    FeatureScene,
    ImageScene,
    Predictor,
    feature_look_up,
)
from fsray.fewshot.methods.steps.step import Step
from fsray.fewshot.models.traits import Traits
from fsray.fewshot.settings import Augment, FeatureLength
from fsray.settings import Settings


class Views(Settings):
    count: int
    augment: Augment


class Head(Step):
    """`step(support, labels, query)` gives one episode's logits from its features.

    `step(encoder, support, labels, query)` gets images instead. Each episode has a fresh copy of
    the step. Further arguments called `names`, `text` and `validation` get the names of its
    classes, the text tower and a fixed split's validation images. A head that fits many episodes
    together overrides `on_features` or `on_images`.
    """

    adjustable = ("transductive",)
    sees_images = False
    sees_support = True
    sees_class_names = False
    sees_text_tower = False
    sees_validation = False  # the validation images of a fixed split, if there are any
    takes_raw_texts = False  # text features that are not scaled to unit length
    scores_novel_classes = False  # its logits go on to the classes that have no support image
    extras: ClassVar[tuple[str, ...]] = ()  # the names of the arguments that follow the queries
    sees_source_mean = False  # the mean feature of the source's images, if there is a source
    takes_variable_episodes = False
    is_measured_in_bf16 = False  # a head that runs the network gets bf16 by default only then
    default_length: ClassVar[FeatureLength] = "same"  # of the features, with feature_length=auto

    @property
    def runs_network(self) -> bool:
        return self.sees_images or self.sees_text_tower

    def asks_for_names(self, network: Traits) -> bool:
        return self.sees_class_names

    def support_views(self) -> Views | None:
        """The augmented views of each image whose features it needs, as its scene's `views`."""
        return None

    def on_features(self, scene: FeatureScene) -> Predictor:
        look_up = feature_look_up(scene.features)
        return one_at_a_time(self.afresh, scene, look_up, None, self.is_transductive, self.extras)

    def on_images(self, scene: ImageScene) -> Predictor:
        given = scene, scene.look_up, scene.encoder
        return one_at_a_time(self.afresh, *given, self.is_transductive, self.extras)

    def afresh(self, *inputs: object) -> Any:
        return copy.deepcopy(self).run_on(*inputs)

    def effort(self, sampler: EpisodeSampler) -> float:
        """A rough cost in forward passes, by which the work is ordered."""
        if self.sees_images:
            return sampler.episodes * sampler.ways * (30 * sampler.shots + sampler.queries)
        return 20 * sampler.episodes

    def sees(self) -> list[str]:
        support = "the encoder and support images" if self.sees_images else "support features"
        more = {
            "the source's mean feature": self.sees_source_mean,
            "the other queries": self.is_transductive,
            "a prior on class counts": self.has_count_prior,
            "class names": self.sees_class_names,
            "validation images, on a fixed split": self.sees_validation,
        }
        return [support, *(words for words, is_seen in more.items() if is_seen)]
