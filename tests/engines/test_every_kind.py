"""The heads that `test_equality.py` leaves out change no answer either, and a cache hit changes no draft."""

import pytest

from tests.engines.harness import Rig, coach, prompt, request
from tests.engines.test_equality import VARIANTS
from tests.support import heads
from tests.support.rounding import steady_dtype

PAIRS = {
    "eagle3": lambda made, folder: (made.hybrid, heads.write_eagle3(folder)),
    "dspark": lambda made, folder: (made.llama, heads.write_block(folder, "rnn")),
    "assistant": lambda made, folder: heads.write_assistant(
        folder, steady_dtype(), use_ordered_embeddings=True
    ),
    "nextn": lambda made, folder: (heads.write_nextn(folder, "deepseek_v3", steady_dtype()),),
}


@pytest.mark.parametrize("name", PAIRS)
def test_in_a_batch_cold_and_from_the_disk(steady, tmp_path, name):
    target, *head = PAIRS[name](steady, tmp_path / "pair")
    more = [VARIANTS[one] for one in ("greedy", "penalties", "thinking")]
    asked = [request(prompt(size, at), 16, **more[at]) for at, size in enumerate((530, 40, 9))]
    plain = Rig(target, off=["mtp", "lookup"])
    expected, drafts = [plain.run(one) for one in asked], []
    for warm in (False, True):
        settings = {"draft_tokens": 3, "draft_quantize": 8, "disk_cache_dir": str(tmp_path / "cache")}
        rig = Rig(target, *head, off=["lookup"], **settings)
        assert rig.ready.fallbacks == ()
        drafter = coach(rig)
        for one, answer in zip(asked, expected, strict=True):
            drafter.teach(one, answer)
        # Alone the second time, so that a row which depended on its neighbours would show.
        answers = [rig.run(one) if warm else rig.submit(one) for one in asked]
        rig.finish()
        rig.engine.cache.disk.wait()
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
        assert all(answer.accepted(rig.ready.engine) for answer in answers)
        assert (answers[0].cached > 500) == warm
        drafts.append(drafter.own)
    both = drafts[0].keys() & drafts[1].keys()
    assert len(both) >= 3 and all(drafts[0][key] == drafts[1][key] for key in both)
