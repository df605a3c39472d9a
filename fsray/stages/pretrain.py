"""Base training on the source."""

from fsray.config.errors import StageError
from fsray.config.settings import Augment, Norm, Train
from fsray.data.augment import Augmenter
from fsray.methods.supervised import SupervisedTrainer
from fsray.models.encoder import initial_encoder
from fsray.stages.encoding import EncoderStage, require_finite
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.stages.stage import Outcome


class Pretrain(EncoderStage):
    """Gives the encoder after the last epoch."""

    kind = "pretrain"
    uses = ("encoder", "augment", "sampling", "supervised")

    norm: Norm
    augment: Augment
    train: Train
    seed: int

    def effort(self, images: int) -> float:
        return 3 * images * self.train.epochs

    def run(self, job: Job) -> Outcome:
        bank = self.open_images(job)
        encoder = initial_encoder(self.architecture, self.seed)
        augment = Augmenter(self.augment, self.image_size)
        trainer = SupervisedTrainer(encoder, bank, augment, self.train, self.norm, self.seed)

        curves: dict[str, list[float]] = {"train_loss": [], "train_accuracy": []}
        if resumed := job.resume():
            state, curves = resumed
            trainer.restore(state)
        for epoch in range(len(curves["train_loss"]), self.train.epochs):
            with job.timed():
                losses, accuracies = trainer.run_epoch(epoch)
            if not losses.isfinite().all():
                step = losses.isfinite().tolist().index(False)
                raise StageError(
                    f"The loss became {losses[step].item()} at step {step + 1} of epoch "
                    f"{epoch + 1}. train.lr={self.train.lr:g} may be too high."
                )
            curves["train_loss"].append(losses.mean().item())
            curves["train_accuracy"].append(100 * accuracies.mean().item())
            job.checkpoint(trainer.state, curves)
            job.progress((epoch + 1) / self.train.epochs)
        require_finite(encoder.state_dict().values(), "The trained weights")
        encoder.save(job.folder)

        batch_size = min(self.train.batch_size, len(bank))
        images = self.train.epochs * (len(bank) // batch_size) * batch_size
        classifier_flops = 6 * trainer.classifier.weight.numel() * images
        work = count_work(encoder, self.image_size, trained=images, head_flops=classifier_flops)
        return Outcome(work, {"batch_size": batch_size}, curves)
