"""A machine of a split model downloads only its own layers."""

import tarfile
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.config.errors import CheckpointError
from paceline.config.files import stamp
from paceline.config.partial_copy import fill, lacking, tensor_spans
from paceline.engines.backends.stock import StockBackend
from paceline.engines.models.loading import load_target
from paceline.engines.split.ownership import Ownership
from paceline.server.pool import hub_parts
from tests.engines.harness import Rig, prompt, request
from tests.gguf.conversions import ARCHIVE, converted
from tests.support.hub import files_of
from tests.support.split import split_rig


def stored(path):
    return {name: file.read_bytes()[start:end] for name, (file, start, end) in tensor_spans(path).items()}


@pytest.fixture(params=["safetensors", "gguf"])
def model(request, tiny, hub, tmp_path):
    """Its place here, and its Hub id."""
    if request.param == "safetensors":
        hub.publish(files_of(tiny.hybrid, "4bit/"))
        return tiny.hybrid, "owner/model/4bit"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "files", filter="data")
    file = converted(tmp_path / "files", "llama")
    hub.publish({"model-Q8_0.gguf": file.read_bytes()})
    return file, "owner/model:Q8_0"


def test_only_its_layers_are_downloaded_and_the_rest_when_they_are_needed(model, hub, home):
    original, location = model
    copy = hub_parts.outline(location, home, tower=False)
    before, whole, ownership = stamp(copy), stored(original), Ownership(copy)
    assert ownership.layout() == Ownership(original).layout() and not ownership.is_whole
    assert hub_parts.pinned_id(copy).endswith(f"@{hub.branches['main']}")

    hub.part_bytes, names = 0, ownership.names(range(1, 2))
    ownership.fetch(range(1, 2), print)
    assert 0 < hub.part_bytes <= sum(len(whole[name]) for name in names) < sum(map(len, whole.values())) / 2
    assert all(stored(copy)[name] == whole[name] for name in names) and stored(copy) != whole

    asked = request(prompt(30), 4, top_logprobs=1)
    assert split_rig(copy).run(asked).logprobs == Rig(original).run(asked).logprobs
    target = load_target(copy, StockBackend())  # as when the other machines are lost
    assert stored(copy) == whole and stamp(copy) == before
    assert mx.isfinite(target.plain_forward()(mx.array([5, 6]))).all()
    hub.down = True
    assert hub_parts.outline(location, home, tower=False) == copy


def test_a_download_that_fails_leaves_no_hole_taken_for_weights(tiny, hub, home):
    hub.publish(files_of(tiny.llama))
    ownership = Ownership(copy := hub_parts.outline("owner/model", home, tower=False))
    hub.ranges = False
    with pytest.raises(CheckpointError, match=r"asked for a part of model\.safetensors, the Hub answers 200"):
        ownership.fetch(range(1), print)
    hub.ranges = True
    ownership.fetch(range(1), print)
    assert ownership.samples(range(1)) == Ownership(tiny.llama).samples(range(1))
    assert [path.name for path in Path(home, "parts").iterdir()] == [copy.name]


RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted).map(tuple), max_size=5)


@given(RANGES, RANGES)
def test_exactly_what_is_wanted_and_not_held_is_asked_for(wanted, held):
    def each(ranges):
        return [at for start, end in ranges for at in range(start, end)]

    assert each(lacking(wanted, lacking(held, []))) == sorted({*each(wanted)} - {*each(held)})


def test_a_name_that_two_files_hold_is_fetched_from_both(tiny, hub, home, tmp_path):
    name, files = "model.embed_tokens.weight", files_of(tiny.llama)
    mx.save_safetensors(str(tmp_path / "mtp"), {name: mx.ones((4, 4))})
    hub.publish(files | {"mtp.safetensors": (tmp_path / "mtp.safetensors").read_bytes()})
    fill(copy := hub_parts.outline("owner/model", home, tower=False), {name}, print)
    assert stored(copy)[name] == stored(tiny.llama)[name]
    assert mx.load(str(copy / "mtp.safetensors"))[name].sum() == 16
