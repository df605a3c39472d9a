"""Adaptation to the unlabelled fifth of the target."""

from fsray.config.settings import AdaBN, Augment
from fsray.data.augment import Augmenter
from fsray.data.sampling import split_20_80
from fsray.methods.adabn import VIEWS, adapt_statistics
from fsray.stages.encoding import EncoderStage, require_finite
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.stages.stage import Outcome


class AdaptStatistics(EncoderStage):
    """Gives the encoder after AdaBN."""

    kind = "adapt"
    uses = ("encoder", "augment", "sampling", "adabn")

    augment: Augment
    adabn: AdaBN
    seed: int

    def effort(self, images: int) -> float:
        return VIEWS * images / 5 * self.adabn.epochs

    def run(self, job: Job) -> Outcome:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        unlabelled, _ = split_20_80(len(bank), bank.groups)
        augment = Augmenter(self.augment, self.image_size)
        passes = 0
        for epoch in range(self.adabn.epochs):
            with job.timed():
                passes += adapt_statistics(
                    encoder, bank, unlabelled, augment, self.adabn, self.seed, epoch
                )
            job.progress((epoch + 1) / self.adabn.epochs)
        require_finite(encoder.buffers(), "The adapted statistics")
        encoder.save(job.folder)
        facts = {"batch_size": min(self.adabn.batch_size, len(unlabelled))}
        return Outcome(count_work(encoder, self.image_size, forward_only=passes), facts)
