"""What an answer may say next: its thinking budget first, then its grammar."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.config.errors import CheckpointError
from paceline.config.grammar import PARSER_LIMITS, first_line
from paceline.config.model_text import tokenizer_file
from paceline.engines.loop.errors import RequestError
from paceline.engines.loop.sampling import Mask
from paceline.engines.loop.thinking import ANSWER, Place, Thought
from paceline.engines.messages import Request


@lru_cache(maxsize=2)
def _tokenizer(model: Path, vocab_size: int, ends: tuple[int, ...]) -> LLTokenizer:
    try:
        return LLTokenizer(tokenizer_file(model).decode(), vocab_size, list(ends) or None)
    except (OSError, ValueError, CheckpointError) as error:
        raise RequestError(
            "This model's tokenizer.json cannot be used with a grammar, so it cannot be held to a schema "
            f"or to a tool call. Ask without those, or choose another model. For a bug report: {error}"
        ) from error


@lru_cache(maxsize=1)  # for a request's other choices, and an agent's next turn
def _compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """The front end's sandbox has compiled it already, with half this stack and under a time limit."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))


@lru_cache(maxsize=4)
def _overshooting(tokenizer: LLTokenizer, marker: bytes) -> list[list[int]]:
    """For each length of the marker's beginning, the tokens that would complete it and go on with words."""
    found: list[list[int]] = [[] for _ in marker]
    for token in range(tokenizer.vocab_size):
        if marker[-1:] in (data := tokenizer.decode_bytes([token])):
            for size, tokens in enumerate(found):
                if (marker[:size] + data).partition(marker)[2].strip():
                    tokens.append(token)
    return found


class Constraint:
    def __init__(self, request: Request, model: Path, vocab_size: int) -> None:
        self._ends, self._vocab_size = request.stop_tokens, vocab_size
        self._tokenizer = partial(_tokenizer, model, vocab_size, self._ends)
        self._matcher: LLMatcher | None = None
        self._failed: tuple[int, LLMatcher] | None = None  # the drafted position at which it hit a limit
        if request.grammar is not None:
            self._matcher = _compiled(self._tokenizer(), request.grammar).deep_copy()
            self._check(self._matcher)
        self._thought: Thought | None = None
        if request.thinking is not None:
            self._thought = Thought(request.thinking, self._spell, strict=self._matcher is not None)
        self._place = self._thought.first() if self._thought else ANSWER

    def _spell(self, token: int) -> bytes:
        return self._tokenizer().decode_bytes([token])

    @staticmethod
    def _check(matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise RequestError(f"The grammar cannot be followed: {first_line(matcher.get_error())}")

    @property
    def thinking(self) -> bool:
        return self._place.phase in ("thinking", "closing")

    @property
    def complete(self) -> bool:
        """The grammar has ended, and there is no stop token to say so."""
        return not self._ends and self._matcher is not None and self._matcher.is_stopped()

    def is_free(self, ahead: int) -> bool:
        """Whatever the next `ahead` tokens are, nothing restricts them or the one after."""
        if self._matcher is not None or self._place.phase == "closing":
            return False
        if self._thought is None or self._thought.budget is None or self._place.phase == "answer":
            return True
        return self._place.count + ahead < self._thought.budget

    @property
    def _closing(self) -> tuple[int, ...]:
        assert self._thought is not None
        return self._thought.closing

    def _step(self, place: Place, matcher: LLMatcher | None, token: int) -> Place:
        if self._thought is not None and place.phase != "answer":
            return self._thought.after(place, token)
        if matcher is not None and token not in self._ends:
            matcher.consume_token(token)
        return ANSWER

    def _barred(self, place: Place) -> list[int]:
        """While it thinks, whatever would get past the grammar."""
        barred = list(self._ends)
        if marker := self._thought and self._thought.end_text:
            for size, tokens in enumerate(_overshooting(self._tokenizer(), marker)):
                barred += tokens if place.tail.endswith(marker[:size]) else []
        return barred

    def commit(self, tokens: list[int]) -> list[int]:
        """Takes the tokens until the answer is `complete`, and returns those."""
        if self._matcher is None and self._place.phase == "answer":
            return tokens
        if self._failed is not None and len(tokens) > self._failed[0]:
            self._check(self._failed[1])
        self._failed = None
        for count, token in enumerate(tokens, 1):
            self._place = self._step(self._place, self._matcher, token)
            if self.complete:
                tokens = tokens[:count]
                break
        if self._matcher is not None:
            self._check(self._matcher)
        return tokens

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if self._place.phase == "closing":
            return list(self._closing[self._place.count :])
        return self._matcher.compute_ff_tokens() if self._matcher and self._place.phase == "answer" else []

    def allows(self, draft: list[int]) -> int:
        """How much of a draft is worth verifying. `masks` has the last word."""
        if self._matcher is None or self._place.phase != "answer":
            return len(draft)
        return self._matcher.validate_tokens(draft)

    def masks(self, draft: Sequence[int]) -> Mask:
        """The tokens allowed before each token of the draft, and after its last."""
        masks = np.ones((len(draft) + 1, self._vocab_size), np.bool_)
        place, matcher = self._place, self._matcher
        for index, mask in enumerate(masks):
            if place.phase == "closing":
                mask[:] = False
                mask[self._closing[place.count]] = True
            elif place.phase == "thinking":
                mask[self._barred(place) if matcher else []] = False
            elif matcher is not None:
                bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
                mask[:] = np.unpackbits(bits, count=self._vocab_size, bitorder="little")
                if matcher.is_error():  # its mask allows only the end, which must not pass for an answer
                    self._failed = (index, matcher)
                    break
            if index == len(draft) or not mask[draft[index]] or draft[index] in self._ends:
                break  # no later row can be reached
            if matcher is not None and matcher is self._matcher:
                matcher = matcher.deep_copy()
            place = self._step(place, matcher, draft[index])
        return masks
