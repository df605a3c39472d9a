"""Supervised base training on the source."""

from fsray.config.settings import Augment, Train, added
from fsray.data.augment import Augmenter
from fsray.methods.supervised import SupervisedTrainer
from fsray.models.encoder import initial_encoder
from fsray.models.weights import save_weights
from fsray.stages.encoding import EncoderStage
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.stages.stage import Outcome
from fsray.stages.training import Validation, fit, kept_epoch

CLASSIFIER_FILE = "classifier.safetensors"


class Pretrain(EncoderStage):
    """Gives the encoder and classifier of the last epoch, or of the best on validation images."""

    kind = "pretrain"
    uses = ("encoder", "augment", "sampling", "supervised")

    norm: str
    augment: Augment
    train: Train
    seed: int
    cosine: bool = added(False)

    def effort(self, images: int) -> float:
        return 3 * images * self.train.epochs

    def run(self, job: Job) -> Outcome:
        bank, train = self.open_images(job), self.train
        is_given = "encoder" in job.inputs
        encoder = (
            self.load_encoder(job) if is_given else initial_encoder(self.architecture, self.seed)
        )
        encoder.precision = self.precision
        augment = Augmenter(self.augment, self.image_size)
        trainer = SupervisedTrainer(
            encoder, bank, augment, train, self.norm, self.seed, self.cosine
        )
        held_out = self.open_images(job, "validation") if "validation" in job.inputs else None

        batch_size = min(train.batch_size, len(bank))
        trained = train.epochs * (len(bank) // batch_size) * batch_size
        validated = train.epochs * len(held_out or ())
        work = count_work(
            encoder,
            self.image_size,
            forward_only=validated,
            trained=trained,
            head_flops=2 * trainer.classifier.weight.numel() * (3 * trained + validated),
        )

        validation = None
        if held_out:
            validation = Validation(
                lambda _: {"val_accuracy": trainer.accuracy_on(held_out)}, flops=work.flops
            )
        curves = fit(job, trainer, train.epochs, f"train.lr={train.lr:g}", validation)
        encoder.save(job.folder)
        save_weights(trainer.classifier, job.folder / CLASSIFIER_FILE)
        facts = {"batch_size": batch_size, "kept_epoch": kept_epoch(curves) or train.epochs}
        return Outcome(work, facts, curves)
