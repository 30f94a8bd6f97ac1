"""From the user's files to prompts, rendered by the code that renders the server's."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from pydantic import ValidationError

from paceline.client.errors import EvalError
from paceline.client.files import Row
from paceline.client.prompt_rows import read_requests
from paceline.config.settings import Defaults
from paceline.engines.messages import Request
from paceline.engines.offline.training.job import Group, Prompts, TrainingError
from paceline.server.api.openai.chat_body import ChatBody
from paceline.server.chat.plan import make_plan
from paceline.server.chat.request import ChatRequest, layered
from paceline.server.errors import ApiError
from paceline.server.pool import Served

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 64  # of each file


def parse_request(body: Row) -> ChatRequest:
    try:
        return ChatBody.model_validate(body).request()
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ApiError as error:
        raise ValueError(error.message) from None


def _digest(request: ChatRequest) -> int:
    """Of what is asked, whatever the sampling, so that no conversation is on both sides of the split."""
    said = [(one.role, one.parts, [(c.name, c.arguments) for c in one.calls]) for one in request.messages]
    return int.from_bytes(hashlib.blake2b(ascii((said, request.tools)).encode(), digest_size=8).digest())


class Reader:
    def __init__(
        self, served: Served, modes: Sequence[bool | None], overrides: Defaults, max_tokens: int, seed: int
    ) -> None:
        """`modes` are the thinking switches that each request is answered with; None is its own."""
        self._served, self._modes, self._overrides = served, modes, overrides
        self._max_tokens, self._seed = max_tokens, seed
        self._skipped: defaultdict[tuple[Path, str], dict[str, None]] = defaultdict(dict)

    def _lines(self, path: Path) -> Iterator[tuple[str, ChatRequest]]:
        try:
            for place, body in read_requests(path):
                try:
                    request = parse_request(body)
                except ValueError as error:
                    raise TrainingError(f"{path}, {place}: {error}") from None
                if any(message.images for message in request.messages):
                    self._skipped[path, "it has images"][place] = None
                else:
                    yield place, request
        except EvalError as error:
            hint = ". Plain prompts belong in a .txt file" * ("is not JSON" in str(error))
            raise TrainingError(f"{error}{hint}") from None

    def _render(self, path: Path, place: str, request: ChatRequest) -> Iterator[Request]:
        seed = (_digest(request) + self._seed) % 2**64 if request.seed is None else request.seed
        for mode in self._modes:
            options = layered(Defaults(enable_thinking=mode), self._overrides, request.options)
            if mode and options.thinking_budget == 0:
                options = options.model_copy(update={"thinking_budget": None})
            try:
                asked = replace(request, options=options, seed=seed, n=1, top_logprobs=None)
                work = make_plan(self._served, asked).work[0]
            except ApiError as error:
                if error.code != "context_length_exceeded":
                    raise TrainingError(f"{path}, {place}: {error.message}") from None
                self._skipped[path, "it is longer than the model's context"][place] = None
            else:
                yield msgspec.structs.replace(work, max_tokens=min(work.max_tokens, self._max_tokens))

    def read(
        self, data: Sequence[Path], held_out: Sequence[Path], limit: int | None, say: Callable[[str], None]
    ) -> Prompts:
        """Without `held_out` files, those of each file's requests with the lowest digests are held out."""
        prompts, kept_apart = Prompts(), set()
        for path in held_out or data:
            digests = sorted({_digest(request) for _, request in self._lines(path)})
            if not digests:
                raise TrainingError(f"{path} holds no text requests")
            share = min(math.ceil(_HELD_OUT_SHARE * len(digests)), _MOST_HELD_OUT)
            chosen = {*digests} if held_out else {*digests[:share]}
            kept_apart |= chosen
            name = path.name if [one.name for one in held_out or data].count(path.name) == 1 else str(path)
            for place, request in self._lines(path):
                if (digest := _digest(request)) in chosen:
                    chosen.remove(digest)
                    for work in self._render(path, place, request):
                        prompts.add(work, Group(name, work.thinking is not None))

        # The files take turns, so that a time budget cuts them all alike.
        readers = {path: self._lines(path) for path in data}
        taken = dict.fromkeys(data, 0)
        while readers:
            for path, lines in list(readers.items()):
                if taken[path] == limit or (line := next(lines, None)) is None:
                    del readers[path]
                elif _digest(line[1]) not in kept_apart:
                    taken[path] += 1
                    for work in self._render(path, *line):
                        prompts.add(work, None)

        for (path, reason), places in self._skipped.items():
            first, *others = places
            say(f"Skipped {path}, {first}: {reason}" + f" (and {len(others)} more)" * bool(others))
        return prompts
