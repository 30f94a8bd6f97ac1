"""What the loop guard takes for a loop, and where it ends one."""

import json
import random

import pytest

from paceline.server.chat import loops
from paceline.server.chat.loops import ANY_TOKENS, PROSE_TOKENS, LoopGuard

SENTENCE = "I think that the answer is the same as before. "


@pytest.fixture(scope="module")
def end_of(smol):
    """With a real vocabulary, since the limits count tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))

    def end(text):
        guard = LoopGuard(lambda token: tokenizer.decode([token]).encode())
        tokens = tokenizer.encode(text).ids
        return next((count for count, token in enumerate(tokens, 1) if guard.stuck_after(token)), None)

    return end


LOOPS = {
    "a sentence": (SENTENCE * 100, PROSE_TOKENS + 20),
    "a paragraph with repeats in it": (
        (SENTENCE * 3 + "Wait, let me check that.\n\n") * 30,
        PROSE_TOKENS + 20,
    ),
    "a list that goes on counting": ("".join(f"{n}. **Rest**: {SENTENCE}\n" for n in range(99)), 700),
    "a word": ("very " * 3000, ANY_TOKENS),
    "blank lines": ("{" + "\n\t" * 5000, ANY_TOKENS + 5),
    "a row without end": ("| a | 0 |\n" * 400, ANY_TOKENS),
}
MEANT = {
    "a rule": "-" * 2000 + "\n" + "- " * 200,
    "an empty table": "| Name | Role | Team |\n|---|---|---|\n" + "|   |   |   |\n" * 100,
    "a table of equal rows": "| not yet assigned | nobody knows when |\n" * 100,
    "a times table": "".join(f"| {n} | times seven is | {7 * n} |\n" for n in range(300)),
    "zeros": json.dumps([[0] * 20] * 20),
    "nulls": json.dumps([None] * 500),
    "equal objects": json.dumps([{"name": "", "active": False, "tags": []}] * 100),
    "counting": "".join(f"{n}\n" for n in range(2500)),
    "a song": "".join(f"{n}. There are {n} green bottles standing on the wall.\n" for n in range(200)),
    "a refrain": SENTENCE * 20,
    "code": "".join(f"def test_{n}():\n    assert parse({n}) is not None\n\n" for n in range(200)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_ended(end_of, name):
    text, latest = LOOPS[name]
    assert PROSE_TOKENS <= end_of(text) <= latest + loops.STRIDE


@pytest.mark.parametrize("name", MEANT)
def test_repetition_that_is_meant_goes_on(end_of, name):
    assert end_of(MEANT[name]) is None


def test_it_ends_at_the_first_look_that_finds_the_copies(monkeypatch):
    least, longest, stride = 20, 8, 3
    monkeypatch.setattr(loops, "STRIDE", stride)
    monkeypatch.setattr(loops, "ANY_TOKENS", least)
    monkeypatch.setattr(loops, "LONGEST_PERIOD", longest)

    def by_definition(tokens):
        for end in range(stride - 1, len(tokens), stride):
            for period in range(1, longest + 1):
                start = end + 1 - max(least, loops.COPIES * period)
                if start >= 0 and tokens[start : end + 1 - period] == tokens[start + period : end + 1]:
                    return end
        return None

    rng, ends = random.Random(0), []
    for _ in range(400):
        units = [rng.choices(range(3), k=rng.randint(1, longest + 2)) for _ in range(3)]
        tokens = [token for unit in units for token in unit * rng.randint(1, 6)]
        guard = LoopGuard(lambda _: b"x")
        ends.append(next((at for at, token in enumerate(tokens) if guard.stuck_after(token)), None))
        assert ends[-1] == by_definition(tokens), tokens
    assert 50 < ends.count(None) < 350
