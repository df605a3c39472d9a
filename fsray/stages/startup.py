"""STARTUP's student, trained on the source and the unlabelled fifth of the target."""

import math
from collections.abc import Mapping
from typing import ClassVar

from safetensors.torch import load_file
from torch import nn

from fsray.config.settings import Augment, Startup
from fsray.data.augment import Augmenter
from fsray.data.sampling import split_20_80
from fsray.methods.startup import PROBED_RATES, PROJECTION, StartupTrainer
from fsray.stages.encoding import EncoderStage
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.stages.pretrain import CLASSIFIER_FILE
from fsray.stages.stage import Outcome
from fsray.stages.training import Validation, fit, kept_epoch
from fsray.store.manifest import Work


class Student(EncoderStage):
    """Gives the student's encoder at its lowest validation loss."""

    kind = "adapt"
    uses = ("encoder", "augment", "sampling", "features", "startup")
    needs: ClassVar[Mapping[str, str]] = {"encoder": CLASSIFIER_FILE}

    norm: str
    augment: Augment
    startup: Startup
    seed: int

    def effort(self, images: int) -> float:
        settings, batch_size = self.startup, self.startup.batch_size
        unlabelled = images / 5 * (1 - settings.target_holdout)
        steps = max(unlabelled // batch_size, 1)  # an epoch drops the rest
        probing = len(PROBED_RATES) * math.ceil(settings.probe_steps / steps)
        epochs = settings.epochs + probing * (settings.lr == "probe")
        return 3 * epochs * steps * (batch_size + 2 * min(batch_size, unlabelled))

    def run(self, job: Job) -> Outcome:
        source, target = self.open_images(job, "source"), self.open_images(job)
        encoder, settings = self.load_encoder(job), self.startup
        weights = load_file(job.inputs["encoder"].folder / CLASSIFIER_FILE)
        classes, d = weights["weight"].shape
        teacher = nn.Linear(d, classes, device=job.device)
        teacher.load_state_dict(weights)
        unlabelled, _ = split_20_80(len(target), target.groups)
        augment = Augmenter(self.augment, self.image_size)
        with job.timed():
            trainer = StartupTrainer(
                encoder,
                teacher,
                source,
                target,
                unlabelled,
                augment,
                settings,
                self.norm,
                self.seed,
            )

        # After the first epoch, and after every even one.
        validation = Validation(
            lambda _: trainer.validate(), lambda epoch: epoch % 2 == 1 or not epoch
        )
        curves = fit(job, trainer, settings.epochs, "startup.lr", validation, trainer.probe)
        encoder.save(job.folder)
        facts = {"first_lr": trainer.first_lr, "kept_epoch": kept_epoch(curves)}
        return Outcome(self._work(trainer, len(curves["val_loss"])), facts, curves)

    def _work(self, trainer: StartupTrainer, validations: int) -> Work:
        source, target, batch_size = trainer.source, trainer.target, self.startup.batch_size
        probes = len(PROBED_RATES) * (self.startup.lr == "probe")
        steps = (self.startup.epochs + probes * trainer.probe_epochs) * trainer.steps_per_epoch
        views = 2 * min(batch_size, len(target.train))
        trained = steps * (min(batch_size, len(source.train)) + views)
        validated = (validations + probes) * (len(source.held_out) + 2 * len(target.held_out))
        forward_only = len(target.train) + len(target.held_out) + validated

        projector = sum(each.numel() for each in trainer.projector.parameters() if each.ndim == 2)
        contrast = steps * views * (projector + views * PROJECTION)
        classifier = trainer.classifier.weight.numel() * (3 * trained + forward_only)
        return count_work(
            trainer.encoder,
            self.image_size,
            forward_only=forward_only,
            trained=trained,
            head_flops=2 * (classifier + 3 * contrast),
        )
