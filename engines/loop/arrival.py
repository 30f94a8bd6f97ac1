"""A request with images, until its length is known. Their sizes tell that, so none is decoded yet."""

from collections.abc import Sequence

from paceline.config.footprint import DECODING_BYTES
from paceline.engines.loop.errors import RequestError
from paceline.engines.messages import EngineSpec, Request
from paceline.engines.models.decoder import ImageError, ImageFile
from paceline.engines.models.vision import Layout, Vision

Images = Sequence[tuple[ImageFile, Layout]]


class Arrival:
    def __init__(self, request: Request, vision: Vision | None, spec: EngineSpec) -> None:
        if vision is None:
            raise RequestError("This model takes no images. Send text only, or choose a vision model.")
        if (places := request.prompt.count(vision.image_token)) != len(request.images):
            raise RequestError(
                f"The prompt has places for {places} images, not {len(request.images)}. Check that the chat "
                "template marks each image once, and that the text holds no such marks."
            )
        self.request, self._vision, self._spec = request, vision, spec
        self.files = vision.decoder.measure(request.images)
        self._images: list[tuple[ImageFile, Layout]] = []

    def advance(self) -> Images | None:
        """Once `files` is done. It runs the processor for one new size; None if there are more."""
        try:
            files, worked = self.files.result(), False
            for file in files[len(self._images) :]:
                self._check_memory(file)
                if not self._vision.knows(file):
                    self._check_length()
                    if worked:
                        return None
                    worked = True
                self._images.append((file, self._vision.layout(file)))
        except ImageError as error:
            raise RequestError(str(error)) from error
        return self._images

    def _check_length(self) -> None:
        # A token of text on each side of an image may merge with the processor's own.
        size = len(self.request.prompt) + sum(len(layout.tokens) - 3 for _, layout in self._images)
        if size >= (room := self._spec.max_context):
            message = f"The prompt has at least {size} tokens, but the model's context holds {room}"
            raise RequestError(f"{message} with the answer.", "context")

    def _check_memory(self, file: ImageFile) -> None:
        if file.decoding_bytes > (room := DECODING_BYTES + self._spec.request_bytes):
            raise RequestError(
                f"An image takes {file.decoding_bytes >> 20} MiB to decode, and this model has {room >> 20}"
                " for that. Send a smaller one, or raise request_bytes."
            )
