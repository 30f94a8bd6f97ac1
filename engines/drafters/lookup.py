"""Drafts that need no weights: what followed the longest earlier match of the last tokens.

Tokens are held as the characters of a string, so that searching runs at the speed of `str.rfind`.
"""

import numpy as np

from paceline.engines.governor import LOOKUP, Draft

LONGEST_DRAFT = 63
_LONGEST_MATCH = 64  # a longer one is no surer
_STORED_TOKENS = 2**16
_LEAD = 32  # tokens of its prompt are stored with an answer, so that its beginning can be found
_END = chr(0x10FFFF)  # of a stored answer; beyond any vocabulary


def _spell(tokens: list[int]) -> str:
    return np.array(tokens, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Answers:
    """A model's latest answers, within a bound."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, text: str) -> None:
        self.text = (self.text + text + _END)[-_STORED_TOKENS:]


def longest_match(text: str, within: str, end: int, least: int) -> tuple[int, int]:
    """The longest suffix of `text`, of at least `least`, in `within[:end]`: its length, and where its latest
    copy ends. (0, 0) if there is none.
    """
    most, best = min(len(text), _LONGEST_MATCH), (0, 0)
    while least <= most and (found := within.rfind(text[-least:], 0, end)) >= 0:
        length, end = least, found + least
        while length < min(most, end) and within[end - length - 1] == text[-length - 1]:
            length += 1
        best, least, end = (length, end), length + 1, end - 1
    return best


class Lookup:
    def __init__(self, tokens: list[int], answers: Answers | None) -> None:
        self._text, self._answers = _spell(tokens), answers
        self._recalled: str | None = None  # the store as it was when matched, if the match is there
        self._length = 0  # of the match; 0 if it must be searched for
        self._next = 0  # the index after it

    def extend(self, tokens: list[int]) -> None:
        # A match that goes on is still the longest, as none grows by more than a token at a time.
        added = "".join(map(chr, tokens))
        self._text += added
        if self._length and (self._recalled or self._text).startswith(added, self._next):
            self._length, self._next = self._length + len(added), self._next + len(added)
        else:
            self._length = 0

    def _search(self) -> None:
        text, self._recalled = self._text, None
        self._length, self._next = longest_match(text, text, len(text) - 1, 1)
        if self._answers is not None:
            stored = self._answers.text
            length, after = longest_match(text, stored, len(stored), max(self._length + 1, 2))
            if length:
                self._length, self._next, self._recalled = length, after, stored

    def propose(self) -> Draft | None:
        if not self._length:
            self._search()
        if not self._length:
            return None
        if self._recalled is not None:
            following = self._recalled[self._next : self._next + LONGEST_DRAFT].partition(_END)[0]
        else:  # a match that runs into the present is a repetition, which goes on repeating
            following = self._text[self._next : self._next + LONGEST_DRAFT]
            following = (following * (LONGEST_DRAFT // len(following) + 1))[:LONGEST_DRAFT]
        if not following:
            return None
        return Draft(
            LOOKUP, list(map(ord, following)), match=self._length, recalled=self._recalled is not None
        )

    def remember(self, prompt_size: int) -> None:
        if self._answers is not None:
            self._answers.add(self._text[max(0, prompt_size - _LEAD) :])
