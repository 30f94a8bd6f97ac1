"""Where a rendered prompt has its system messages and its tools, which sparse prefill reads whole.

Templates put them first, inside the first question, or before the last one. So they are found in the text.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from paceline.engines.messages import Spans
from paceline.server.chat.request import Message
from paceline.server.chat.vocabulary import Encoded, Vocabulary
from paceline.server.errors import ApiError

_MARGIN = 4  # tokens: a text that is cut may be tokenised otherwise at the cut
_MOST_PLACES = 8  # of one system message, which a conversation may quote


def _common(one: str, other: str) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def _places(text: str, said: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := text.find(said, end)) >= 0:
        yield start, (end := start + len(said))


def instruction_spans(
    text: str, messages: Sequence[Message], without_tools: Callable[[], str] | None
) -> Iterator[tuple[int, int]]:
    """In characters. `without_tools` renders the same messages, if there are tools."""
    parts = (part for message in messages if message.role == "system" for part in message.parts)
    for said in sorted({part.strip() for part in parts if isinstance(part, str)} - {""}):
        yield from islice(_places(text, said), _MOST_PLACES)
    if without_tools:
        try:
            bare = without_tools()
        except ApiError:
            bare = ""
        start = _common(text, bare)
        yield start, len(text) - _common(text[start:][::-1], bare[start:][::-1])


def in_tokens(spans: Sequence[tuple[int, int]], text: str, encoded: Encoded, vocabulary: Vocabulary) -> Spans:
    def index(position: int) -> int:
        chars, tokens = next(seam for seam in reversed(encoded.seams) if seam[0] <= position)
        return tokens + len(vocabulary.encode(text[chars:position]))

    return tuple((max(index(start) - _MARGIN, 0), index(end) + _MARGIN) for start, end in spans)
