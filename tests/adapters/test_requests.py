"""Adapters with the rest of the engine, and through a server."""

import json
import os
import shutil
import signal

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from paceline.engines.messages import AdapterSpec
from tests.adapters.writing import spec, write_mlx, write_peft
from tests.engines.harness import Rig, around_image, coach, picture, prompt, request
from tests.support.server import serve, until


def test_drafts_batches_and_resuming_change_no_answer(steady, tmp_path):
    write_mlx(tmp_path / "a", steady.hybrid, ends=True)
    options = {"adapters": (spec(tmp_path / "a"),), "draft_tokens": 3}
    rig = Rig(steady.hybrid, steady.mtp(steady.hybrid), **options)
    asked = [
        request(prompt(20, seed), 12, adapter=name, top_logprobs=1)
        for seed, name in enumerate(("a", None, "a"))
    ]
    alone, drafter = [rig.run(one) for one in asked], coach(rig)
    for one, answer in zip(asked, alone, strict=True):
        drafter.teach(one, answer)
    together = [rig.submit(one) for one in asked]
    rig.finish()
    for found, right in zip(together, alone, strict=True):
        assert (found.tokens, found.logprobs) == (right.tokens, right.logprobs)
        assert 0 < found.accepted() < found.drafted()
    resumed = rig.run(request(asked[0].prompt, 12, adapter="a", generated=alone[0].tokens[:5]))
    assert resumed.tokens == alone[0].tokens[5:]
    assert rig.run(request(asked[0].prompt, 12)).tokens != alone[0].tokens
    assert "no adapter named b" in rig.run(request(adapter="b")).end.message


def test_the_text_around_an_image_has_the_adapters_embeddings(float32, tmp_path):
    model = write_mlx(tmp_path / "a", float32.hybrid, ends=True)
    merged = shutil.copytree(float32.hybrid, tmp_path / "merged")
    weights = mx.load(str(float32.hybrid / "model.safetensors")) | dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(merged / "model.safetensors"), weights, {"format": "mlx"})
    rig = Rig(float32.hybrid, adapters=(spec(tmp_path / "a"),))

    def chosen(rig, adapter=None):
        tokens = around_image(prompt(6), prompt(5, 1))
        answer = rig.run(request(tokens, 4, images=(picture(),), adapter=adapter, top_logprobs=0))
        return [one.logprob for event in answer.rounds for one in event.logprobs]

    assert chosen(rig, "a") == pytest.approx(right := chosen(Rig(merged)), abs=0.03)
    assert chosen(rig) != pytest.approx(right, abs=0.1)


def test_the_prefix_cache_knows_an_adapter_by_its_content(steady, tmp_path):
    for seed, name in enumerate("ab"):
        write_mlx(tmp_path / name, steady.llama, layers=1, seed=seed)

    def start(**folders):
        adapters = tuple(AdapterSpec(name=name, path=str(tmp_path / one)) for name, one in folders.items())
        disk = {"disk_cache_dir": str(tmp_path / "disk"), "disk_cache_bytes": 2**28}
        return Rig(steady.llama, off=(), adapters=adapters, draft_tokens=0, **disk)

    def ask(rig, name):
        answer = rig.run(request(prompt(520), 3, adapter=name, top_logprobs=1))
        rig.engine.cache.disk.wait()
        return answer

    rig = start(one="a")
    first = {name: ask(rig, name) for name in (None, "one")}
    assert [answer.cached for answer in first.values()] == [0, 0]
    assert first[None].logprobs != first["one"].logprobs
    for name, answer in first.items():
        assert (again := ask(rig, name)).cached == 519 and again.logprobs == answer.logprobs
    rig = start(one="b", renamed="a")
    assert ask(rig, "one").cached == 0
    assert (again := ask(rig, "renamed")).cached == 519 and again.logprobs == first["one"].logprobs


def test_a_server_answers_under_the_adapters_name_and_survives_a_crash(steady, tmp_path):
    write_peft(tmp_path / "tuned", steady.llama)
    with serve("--model", steady.llama, "--adapter", tmp_path / "tuned") as server:

        def ask(model, **more):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
            return body | {"max_tokens": 400, "reasoning_effort": "none"} | more

        def text(model, **more):
            reply = server.http.post("/v1/chat/completions", json=ask(model, **more)).json()
            return reply["choices"][0]["message"]["content"]

        whole = text("tuned")
        assert not whole.startswith(text(steady.llama.name, max_tokens=16))
        shape = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": ["yes", "no"]}}}
        assert json.loads(text("tuned", response_format=shape)) in ("yes", "no")

        pid, pieces = server.status()["pid"], []
        for chunk in server.client.chat.completions.create(**ask("tuned", stream=True)):
            pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
            if pieces and pid:
                pid = os.kill(pid, signal.SIGKILL)
        assert "".join(pieces) == whole
        assert until(lambda: server.status()["restarts"]) == 1
