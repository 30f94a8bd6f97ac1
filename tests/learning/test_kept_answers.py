import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.engines.learning.answers import Shelf, describe, read_answers
from paceline.engines.learning.examples import KeptExamples
from paceline.engines.messages import Sampling
from paceline.engines.offline.training import batches

WIDTH = 64


def hidden(tokens):
    """A row depends on every token up to it."""
    sums = np.cumsum(np.array(tokens) * np.arange(1, len(tokens) + 1)) % 30_000
    return np.repeat(sums.astype(np.uint16)[:, None], WIDTH, axis=1)


def add(shelf, prompt, answer):
    tokens = prompt + answer
    one = describe(tokens, len(prompt), Sampling(), (1,), 40, 50)
    spans = [span for span in one.spans() if not shelf.has_block(span[0])]
    shelf.add(one, {name: hidden(tokens)[start:end].tobytes() for name, start, end in spans})
    return one.key, tokens


def on_disk(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 130), st.integers(0, 2), st.integers(2, 70)), min_size=1, max_size=12),
    st.sampled_from([10, 40_000, 10**6]),
    st.sampled_from([None, 16]),
)
def test_any_traffic_stays_within_the_cap_and_gives_each_anchor_its_own_rows(requests, cap, window):
    with tempfile.TemporaryDirectory() as name:
        shelf, sight = Shelf(folder := Path(name), cap, WIDTH), batches.Sight(4, window, 2)
        whole = dict(add(shelf, [7] * size + [last], [last + 1] * count) for size, last, count in requests)
        assert on_disk(folder) <= shelf.nbytes <= cap
        assert cap < 10**6 or len(shelf.answers) == len(whole)
        again = Shelf(folder, cap, WIDTH)
        assert (again.answers, again.nbytes, again.damaged) == (shelf.answers, shelf.nbytes, 0)
        kept = KeptExamples(folder, WIDTH)
        pieces = next(batches.steps(kept.of(shelf.answers), sight, 0)) if shelf.answers else []
        batch = batches.gather(kept, pieces, sight) if pieces else None
        for at, (key, anchor) in enumerate((one.example.key, at) for one in pieces for at in one.anchors):
            seen = np.array(batch.features.astype(mx.bfloat16).view(mx.uint16))[batch.visible[at]]
            places = batch.positions[batch.visible[at]]
            assert sorted(places) == list(range(min(places), anchor))
            assert np.array_equal(seen, hidden(whole[key])[places])
            assert batch.tokens[at, 0] == whole[key][anchor]


def test_a_system_prompt_is_stored_once_and_some_old_traffic_stays(tmp_path):
    shelf = Shelf(tmp_path, 10**6, WIDTH)
    for index in range(300):
        add(shelf, [7] * 64 + [index], [1, 2, 3])
    numbers = [answer.number for answer in shelf.answers]
    assert len(list(tmp_path.glob("blocks/*"))) == len(numbers) + 2
    assert numbers[-80:] == list(range(221, 301)) and len(numbers) < 250 and numbers[0] < 30


def test_repeats_are_counted(tmp_path):
    shelf = Shelf(tmp_path, 10**6, WIDTH)
    for answer in ([1, 2], [1, 3], [1, 2], [1, 2]):
        add(shelf, [7], answer)
    assert [answer.times for answer in read_answers(tmp_path)] == [3, 1]


def test_what_a_crash_left_half_written_is_dropped(tmp_path):
    shelf = Shelf(tmp_path, 10**6, WIDTH)
    for index in range(3):
        add(shelf, [index], [1, 2, 3])
    (tmp_path / "answers/1.json").write_text('{"version": 1, "num')
    (tmp_path / "blocks" / shelf.answers[1].blocks[0]).write_bytes(b"short")
    (tmp_path / "blocks/orphan").touch()
    again = Shelf(tmp_path, 10**6, WIDTH)
    assert (again.damaged, again.answers, read_answers(tmp_path)) == (2, *[shelf.answers[2:]] * 2)
    assert [file.name for file in tmp_path.glob("blocks/*")] == shelf.answers[2].blocks
