"""CLIP's two towers (Radford et al., 2021), on open_clip."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from open_clip import CLIP, SimpleTokenizer
from torch import Tensor

from fsray.errors import StageError

_MARKS = 2  # the tokens that start and end a text


class Clip(CLIP):  # type: ignore[misc]
    """A backbone, with the names of its weights as open_clip's files have them."""

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.encode_image(images)
        return features

    def text_features(self, texts: Sequence[str]) -> Tensor:
        tokenizer = _tokenizer(self.context_length)
        for text in texts:
            if (count := len(tokenizer.encode(text)) + _MARKS) > self.context_length:
                raise StageError(
                    f"The text {text!r} has {count} tokens, and this model reads "
                    f"{self.context_length}. Shorten the prompt or the class's name."
                )
        features: Tensor = self.encode_text(tokenizer(list(texts)).to(self.logit_scale.device))
        return features


@cache
def _tokenizer(length: int) -> Any:
    return SimpleTokenizer(context_length=length)
