"""The text that a model is calibrated and compared on, as sequences of its tokens."""

import inspect
import itertools
import random
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module, resources
from pathlib import Path
from pydoc_data.topics import topics

from paceline.cli.train_data import parse_request
from paceline.client.errors import EvalError
from paceline.client.files import Row, file_kind, read_items
from paceline.client.prompt_rows import chat_body, read_requests
from paceline.client.spreadsheets import Columns
from paceline.config.text_files import read_text
from paceline.engines.offline.quantizing.job import MOST_SEQUENCES, SEQUENCE_TOKENS, QuantizingError, Tokens
from paceline.server.chat.model import text_model
from paceline.server.chat.plan import make_plan
from paceline.server.errors import ApiError
from paceline.server.pool import Served

HELD_OUT_SEQUENCES = 4
_ROWS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")  # any other file is running text
_LEAST_TOKENS = 16  # of a sequence
_MOST_CHARACTERS = 16 * SEQUENCE_TOKENS * MOST_SEQUENCES  # of a file, that are tokenised
_MOST_REQUESTS = 2000
_MOST_TOKENS = 4 * SEQUENCE_TOKENS * MOST_SEQUENCES  # of a file's requests
_TEXT = Columns(("text",), ("text",))
_PASSAGE = 2000  # characters
# Every Python has these. The last of each kind are held out.
_SOURCES = (
    "difflib",
    "argparse",
    "heapq",
    "statistics",
    "smtplib",
    "calendar",
    "zipfile",
    "fractions",
    "textwrap",
)


def _passages(text: str) -> list[str]:
    return [text[at : at + _PASSAGE] for at in range(0, len(text), _PASSAGE)]


def _shuffled(texts: Iterable[str]) -> list[str]:
    passages = list(dict.fromkeys(passage for text in texts for passage in _passages(text)))
    return random.Random(0).sample(passages, len(passages))


def _in_turn(*kinds: Iterable[Tokens]) -> Iterator[Tokens]:
    return (one for row in itertools.zip_longest(*kinds) for one in row if one is not None)


def _is_document(row: object) -> bool:
    """A row of a corpus has its running text under `text`, and no request."""
    try:
        chat_body(row)
    except ValueError:
        return isinstance(row, dict) and "text" in row
    return False


def _corpus(path: Path) -> str | None:
    """None for a file that does not begin as one."""
    texts, size = list[str](), 0
    try:
        for place, row in read_items(path, _TEXT):
            if not texts and not _is_document(row):
                break
            if not isinstance(row, dict) or not isinstance(text := row.get("text") or "", str):
                raise QuantizingError(f"{path}, {place}: it has no string under `text`")
            texts.append(text.strip("\n"))
            if (size := size + len(text)) > _MOST_CHARACTERS:
                break
    except EvalError as error:
        if texts:
            raise QuantizingError(str(error)) from None
    return "\n\n".join(filter(None, texts)) if texts else None


class Text:
    def __init__(self, served: Served, say: Callable[[str], None]) -> None:
        self._served, self._say = served, say
        try:
            self._vocabulary = text_model(served.path, served.model_id, served.chat_template).vocabulary
        except ApiError as error:
            raise QuantizingError(error.message) from None
        plain, marked = (self._vocabulary.encode("a", add_special=special) for special in (False, True))
        self._start = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
        self._size = min(SEQUENCE_TOKENS, served.max_context)

    def _cut(self, documents: Iterable[Tokens]) -> Iterator[Tokens]:
        """End to end, in sequences that each begin as the model expects."""
        size, start = self._size - len(self._start), len(self._start)
        tokens = itertools.chain.from_iterable(
            one[start * (one[:start] == self._start) :] for one in documents
        )
        while len(sequence := list(itertools.islice(tokens, size))) >= min(_LEAST_TOKENS, size):
            yield self._start + sequence

    def _plain(self, texts: Iterable[str]) -> Iterator[Tokens]:
        return self._cut(self._vocabulary.encode(text, add_special=False) for text in texts)

    def _render(self, body: Row) -> Tokens:
        """Raises ValueError. A request with images, or one that is too long, gives nothing."""
        request = parse_request(body)
        try:
            images = any(message.images for message in request.messages)
            return [] if images else make_plan(self._served, request).work[0].prompt
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise ValueError(error.message) from None
        return []

    def _requests(self, path: Path) -> Iterator[Tokens]:
        """A system message or tools that many of them share count once."""
        seen: set[int] = set()
        skipped, count = [], 0
        try:
            for place, body in itertools.islice(read_requests(path), _MOST_REQUESTS):
                try:
                    tokens = self._render(body)
                except ValueError as error:
                    raise QuantizingError(f"{path}, {place}: {error}") from None
                blocks = [tuple(tokens[at : at + 64]) for at in range(0, len(tokens), 64)]
                _, *keys = itertools.accumulate(blocks, lambda key, block: hash((key, block)), initial=0)
                new = [block for key, block in zip(keys, blocks, strict=True) if key not in seen]
                yield list(itertools.chain.from_iterable(new))
                seen.update(keys)
                skipped += [place] * (not tokens)
                if (count := count + sum(map(len, new))) > _MOST_TOKENS:
                    break
        except EvalError as error:
            raise QuantizingError(str(error)) from None
        if skipped:
            self._say(f"Skipped {len(skipped)} in {path} with images or too many tokens, first {skipped[0]}.")

    def read(self, files: Sequence[Path]) -> list[Tokens]:
        """The files take turns."""
        kinds = []
        for path in dict.fromkeys(files):
            text = _corpus(path) if file_kind(path) in _ROWS else read_text(path)
            if text is None:
                kinds.append(list(self._cut(self._requests(path))))
            else:
                kinds.append(list(self._plain([text.strip()[:_MOST_CHARACTERS]])))
            if not kinds[-1]:
                raise QuantizingError(f"{path} holds no text, or fewer than {_LEAST_TOKENS} tokens")
        return list(_in_turn(*kinds))

    def recorded(self, recording: Path) -> list[Tokens]:
        """Nobody asked for it, so one that is of no use stops nothing."""
        if not recording.exists():
            return []
        try:
            sequences = self.read([recording])
        except QuantizingError as error:
            self._say(f"Note: the recording is not used: {error}.")
            return []
        self._say(f"Calibrating on the recording, {recording}.")
        return sequences

    def _pythons(self, held_out: bool) -> Iterator[Tokens]:
        """Its manual, and the source of its library."""
        manual = _shuffled(topics.values())
        modules = map(import_module, _SOURCES[-2:] if held_out else _SOURCES[:-2])
        code = _shuffled(map(inspect.getsource, modules))
        return _in_turn(self._plain(manual[-20:] if held_out else manual[:-20]), self._plain(code))

    def held_out(self, count: int | None = None) -> list[Tokens]:
        return list(itertools.islice(self._pythons(held_out=True), count or HELD_OUT_SEQUENCES))

    def spells_alike(self, other: "Text", sequences: Sequence[Tokens]) -> bool:
        tokens = {token for sequence in sequences for token in sequence}
        return all(self._vocabulary.data(token) == other._vocabulary.data(token) for token in tokens)

    def built_in(self) -> Iterator[Tokens]:
        own = tomllib.loads(resources.files(__package__).joinpath("calibration.toml").read_text("utf-8"))
        chats = []
        for body in own["chats"]:
            try:
                chats.append(self._render(body))
            except ValueError:  # a template may refuse tools or a system message
                continue
        texts = list(self._plain(f"{text}\n\n" for text in own["texts"]))
        random.Random(0).shuffle(texts)
        ours = _in_turn(texts[::3], self._cut(chats), texts[1::3], texts[2::3])
        pythons = self._pythons(held_out=False)
        return itertools.chain(_in_turn(*[ours] * 4, itertools.islice(pythons, 8)), pythons)

    def split(self, theirs: list[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
        """To calibrate on, and to hold out. Our text takes turns with theirs, to keep the model general."""
        count = min(HELD_OUT_SEQUENCES, len(theirs) // 4)
        if theirs and not count:
            self._say("Note: the data is too short to hold any out, so the result is measured on other text.")
        held_out, theirs = theirs[len(theirs) - count :] or self.held_out(), theirs[: len(theirs) - count]
        return list(itertools.islice(_in_turn(theirs, self.built_in()), MOST_SEQUENCES)), held_out
