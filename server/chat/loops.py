"""Notices an answer that is stuck in a loop.

The verdict depends on the tokens alone, so drafts, batches and resumes cannot move it.
"""

import re
from collections.abc import Callable

LONGEST_PERIOD = 1024  # tokens; it also bounds the work for each token
STRIDE = 16  # tokens from one look to the next
COPIES = 4
PROSE_TOKENS = 512
ANY_TOKENS = 2048  # tables, arrays of zeros and rules repeat for good reasons, so they get more room

_WORDS = re.compile(r"[^\W\d_]+")
_BEFORE_NUMBER = b" \t*#"  # as in "**3." and "## 3."


class _Repeats:
    def __init__(self, least: int) -> None:
        self._least = least
        self._recent = ""  # a character for each token, since strings compare quickest
        self._unseen: list[int] = []

    def add(self, token: int) -> list[int]:
        """The tokens of one copy, if the latest tokens are found to be enough copies of it."""
        self._unseen.append(token)
        if len(self._unseen) < STRIDE:
            return []
        kept = self._recent[-max(self._least, COPIES * LONGEST_PERIOD) :]
        recent = self._recent = kept + "".join(map(chr, self._unseen))
        self._unseen.clear()
        if len(recent) < self._least:
            return []
        for period in range(1, min(LONGEST_PERIOD, len(recent) // COPIES) + 1):
            if recent[-1 - period] == recent[-1]:
                span = max(self._least, COPIES * period)
                if recent.endswith(recent[-span:-period]):
                    return list(map(ord, recent[-period:]))
        return []


class LoopGuard:
    def __init__(self, data: Callable[[int], bytes]) -> None:
        """`data` gives a token's bytes."""
        self._data = data
        self._exact, self._unnumbered = _Repeats(ANY_TOKENS), _Repeats(PROSE_TOKENS)
        self._at_line_start = True

    def stuck_after(self, token: int) -> bool:
        if self._exact.add(token):
            return True
        if self._numbers_a_line(self._data(token)):  # a list that is stuck goes on counting
            return False
        copy = self._unnumbered.add(token)
        return bool(copy) and _is_prose(b"".join(map(self._data, copy)).decode(errors="ignore"))

    def _numbers_a_line(self, data: bytes) -> bool:
        if self._at_line_start and data.strip(_BEFORE_NUMBER).isdigit():
            return True
        _, newline, rest = data.rpartition(b"\n")
        self._at_line_start = (self._at_line_start or bool(newline)) and not rest.strip(_BEFORE_NUMBER)
        return False


def _is_prose(text: str) -> bool:
    """Mostly letters, and neither a table's row nor a value or two, such as `null, `."""
    words, visible = _WORDS.findall(text), "".join(text.split())
    letters = "".join(words)
    varied = len(set(words)) >= 3 or len({letter for letter in letters if not letter.isascii()}) >= 6
    return varied and "|" not in text and 4 * len(letters) >= 3 * len(visible)
