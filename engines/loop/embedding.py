"""A worker's loop for an embedding model or a cross-encoder. A request is one batch, and one pass."""

import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np

from paceline.engines.loop.loading import limit_memory, open_backend
from paceline.engines.messages import EngineSpec, Event, Failed, Finished, Progress, Ready, Report, Request
from paceline.engines.models.base import Say
from paceline.engines.models.encoder import load_encoder

_TRIAL_TOKENS = 16


class Embedder:
    """Takes the scheduler's place, with the same methods."""

    def __init__(self, spec: EngineSpec, send: Callable[[list[Event]], None], progress: Say) -> None:
        """Raises LoadError."""
        self._send, self._queue = send, list[Request]()  # by priority, then by arrival
        cache = "kv_bits" if spec.kv_bits in (4, 8) else "key_bits or value_bits"
        unused = {"draft_model": spec.drafters, cache: spec.kv_bits, "wired_memory": spec.wired_memory}
        notes: list[str] = []
        backend = open_backend(spec, notes.append)
        progress("loading weights")
        self._encoder = load_encoder(Path(spec.path), backend, spec.quantize, notes.append)
        limit_memory(spec, backend, self._encoder.weight_bytes, notes.append)
        kind = "an embedding model" if self._encoder.name == "embedding" else "a cross-encoder"
        notes += [f"{name} has no effect on {kind}" for name, value in unused.items() if value]
        began = time.perf_counter()
        self._encoder([[0] * min(_TRIAL_TOKENS, spec.max_context)])
        self._token_s = (time.perf_counter() - began) / _TRIAL_TOKENS
        self.ready = Ready(
            engine=self._encoder.name,
            drafters=(),
            backend=backend.name,
            fallbacks=(*notes, *backend.fallbacks),
            vocab_size=self._encoder.vocab_size,
            image_token=None,
            weight_bytes=self._encoder.weight_bytes,
        )

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def submit(self, request: Request) -> None:
        if problem := self._problem(request):
            self._send([Failed(request.id, "invalid", problem)])
        else:
            self._queue.append(request)
            self._queue.sort(key=lambda one: -one.priority)

    def _problem(self, request: Request) -> str | None:
        size, width = self._encoder.vocab_size, self._encoder.width
        if not request.inputs or not all(request.inputs):
            return "An embedding model takes inputs to embed, and none may be empty."
        if size and not all(0 <= token < size for row in request.inputs for token in row):
            return f"An input has a token outside 0 to {size - 1}."
        if (request.dimensions or 0) > width:
            return f"dimensions is {request.dimensions}, but the model's vectors have {width}."
        return None

    def cancel(self, name: str) -> None:
        self._queue = [request for request in self._queue if request.id != name]

    def step(self) -> None:
        request = self._queue.pop(0)
        seconds = self._token_s * len(request.inputs) * max(map(len, request.inputs))
        self._send([Progress("embedding", (request.id,), 4 * seconds if seconds > 2 else 0.0)])
        vectors = self._encoder(request.inputs, request.dimensions, request.token_types)
        if not mx.isfinite(vectors).all():
            self._send(
                [
                    Failed(
                        request.id,
                        "internal",
                        "The model gave a result that is not finite, so it may be damaged.",
                    )
                ]
            )
            return
        data, size = np.asarray(vectors).tobytes(), vectors.shape[1] * vectors.itemsize
        self._send([Finished(request.id, "stop", [data[at : at + size] for at in range(0, len(data), size)])])

    def report(self) -> None:
        gauges = Report(
            running=int(self.busy),
            waiting=max(len(self._queue) - 1, 0),
            memory_bytes=mx.get_active_memory(),
            prefix_cache_bytes=0,
            drafters={},
            governor="",
        )
        self._send([gauges])
