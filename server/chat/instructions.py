"""Where a rendered prompt has its system messages and its tools, which sparse prefill reads whole.

Templates put them first, inside the first question, or before the last one. So they are found in the text.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice

from paceline.engines.messages import Spans
from paceline.server.chat.request import Message
from paceline.server.chat.vocabulary import Encoded, Vocabulary
from paceline.server.errors import ApiError

_MARGIN = 4  # tokens: a text that is cut may be tokenised otherwise at the cut
_QUOTED = 8  # times that a conversation may hold a system message's words besides

Render = Callable[[list[Message], bool], str]  # as the prompt was: these messages, with its tools or without


def _common(one: str, other: str) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def _places(text: str, said: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := text.find(said, end)) >= 0:
        yield start, (end := start + len(said))


def _marked(message: Message, mark: str) -> Message:
    """Inside its spaces, which a template may trim."""
    parts = (
        part.replace(part.strip(), mark + part.strip() + mark, 1)
        if isinstance(part, str) and part.strip()
        else part
        for part in message.parts
    )
    return replace(message, parts=tuple(parts)) if message.role == "system" else message


def _system_spans(text: str, messages: Sequence[Message], render: Render) -> list[tuple[int, int]]:
    """Marks show them even where a template rewrites them. If marks change the rest, their words must do."""
    parts = (part for message in messages if message.role == "system" for part in message.parts)
    if not (said := {part.strip() for part in parts if isinstance(part, str)} - {""}):
        return []
    mark = str(secrets.randbits(96))  # digits, which no filter of a template escapes or changes
    with suppress(ApiError):
        pieces = render([_marked(message, mark) for message in messages], True).split(mark)
        if len(pieces) % 2 and "".join(pieces) == text:
            ends = [*accumulate(map(len, pieces))]
            return [*zip(ends[::2], ends[1::2], strict=False)]
    most = _QUOTED + len(messages)
    return [span for one in sorted(said) for span in islice(_places(text, one), most)]


def instruction_spans(
    text: str, messages: Sequence[Message], render: Render, *, has_tools: bool
) -> Iterator[tuple[int, int]]:
    """In characters."""
    yield from _system_spans(text, messages, render)
    if has_tools:
        try:
            bare = render([*messages], False)
        except ApiError:
            bare = ""
        start = _common(text, bare)
        yield start, len(text) - _common(text[start:][::-1], bare[start:][::-1])


def in_tokens(spans: Sequence[tuple[int, int]], text: str, encoded: Encoded, vocabulary: Vocabulary) -> Spans:
    def index(position: int) -> int:
        chars, tokens = next(seam for seam in reversed(encoded.seams) if seam[0] <= position)
        return tokens + len(vocabulary.encode(text[chars:position]))

    return tuple((max(index(start) - _MARGIN, 0), index(end) + _MARGIN) for start, end in spans)
