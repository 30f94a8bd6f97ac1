"""Real servers and nodes on loopback."""

import os
import shutil
import signal
import socket
import subprocess

import mlx.core as mx
import pytest

from paceline.client.launch import PACELINE
from paceline.config.settings import ConfigError, Settings
from paceline.engines.models.base import LoadError
from paceline.engines.split import link
from paceline.engines.split.link import Link, Unfit, Unreachable, framed
from paceline.engines.split.orders import Join, Refused, Said
from paceline.engines.split.ownership import Ownership
from paceline.server.pool.catalog import Catalog
from tests.engines.harness import Rig
from tests.pool.faults import ask, faulty, gone, joined, post, streaming, text_of
from tests.support.checkpoints import read_config
from tests.support.nodes import KEY, node, serve_split
from tests.support.server import serve, until
from tests.support.split import in_one_process, split_spec

# Lookup would remember an answer, and finish it before it could be interrupted.
QUICK = {"PACELINE_RECOVERY__NODE_SILENCE_S": 3, "PACELINE_DISABLE": "lookup"}
LONG = "Say it again. " * 60


def interrupted(server, action):
    """A stream's chunks, with `action` after the first few."""
    with streaming(server, server.model, 60, text=LONG) as chunks:
        first = [next(chunks) for _ in range(4)]
        action()
        return [*first, *chunks]


def test_three_machines_and_then_fewer_give_one_answer(steady):
    model = steady.hybrid
    flags = ["--split", "always", "--draft-model", steady.dflash(model), "--draft-tokens", 2]
    with serve_split(model, *flags, count=2, env=QUICK, start=faulty) as server:
        expected, (first, second) = text_of(ask(server, server.model, 60, text=LONG)), server.nodes
        machines = until(lambda: (all_ := server.status()["machines"])[0]["round_trip_ms"] and all_)
        assert [one["address"] for one in machines] == [first.address, second.address, "this machine"]
        layers = [at for one in machines for at in range(one["layers"][0], one["layers"][1] + 1)]
        assert layers == list(range(1, read_config(model)["text_config"]["num_hidden_layers"] + 1))
        assert all(0 < one["weights"] < one["reserved"] and one["resident"] for one in machines)
        server.faults.clear(step_s=0.02)

        stopped = first.worker_pid

        def lose_both():
            os.kill(stopped, signal.SIGSTOP)
            until(lambda: server.status()["restarts"])
            second.kill()

        assert joined(interrupted(server, lose_both)) == expected and gone(stopped)
        status = server.status()
        assert [one["address"] for one in status["machines"]] == [first.address, "this machine"]
        assert second.address in status["fallbacks"][0] and status["quarantine"] == {}
        assert f"lost the node {first.address}, whose worker was stopped" in server.log()

        assert joined(interrupted(server, first.kill)) == expected  # one worker's
        assert server.status()["machines"] == []
        first.start()
        until(lambda: len(server.status()["machines"]) == 2)


@pytest.fixture(scope="module")
def large(steady):
    """Flags under which a model's caches fit on two machines, and not on one."""
    settings = Settings(model=str(steady.llama), prefix_cache_bytes=2**30, max_context=1024)
    [entry] = Catalog(settings, 2**40).entries.values()
    return ["--memory-bytes", entry.plan.least - 2**28], "prefix_cache_bytes = '1GiB'\nmax_context = 1024"


def test_a_model_that_needs_its_node_waits_for_it_and_then_names_it(steady, large):
    env, (limit, config) = QUICK | {"PACELINE_RECOVERY__NODE_WAIT_S": 5}, large
    with serve_split(steady.llama, *limit, node_flags=limit, config=config, env=env, start=faulty) as server:
        expected, [other] = text_of(ask(server, server.model, 60, text=LONG)), server.nodes
        server.faults.clear(step_s=0.02)

        def reboot():
            other.kill()
            until(lambda: server.status()["stage"] == f"waiting for {other.address}")
            other.start()

        assert joined(interrupted(server, reboot)) == expected
        error = interrupted(server, other.kill)[-1]["error"]
        assert (
            error["code"] == "node_lost" and f"the node {other.address} cannot be reached" in error["message"]
        )
        other.start()
        assert post(server, server.model).status_code == 200


@pytest.fixture(scope="module")
def lender(steady, tmp_path_factory):
    """A node with a model as it is, with one weight changed, and in another type."""
    folder = tmp_path_factory.mktemp("lent")
    for name in ("same", "tuned", "wider"):
        file = shutil.copytree(steady.llama, folder / name) / "model.safetensors"
        weights = mx.load(str(file))
        mx.eval(weights)
        if name == "tuned":
            weights["model.layers.0.mlp.up_proj.weight"] *= 2
        if name == "wider":
            other = {mx.bfloat16: mx.float32, mx.float32: mx.bfloat16}
            weights = {key: value.astype(other[value.dtype]) for key, value in weights.items()}
        mx.save_safetensors(str(file), weights)
    with node("--model-dir", folder, env={"HF_HUB_OFFLINE": 1}) as running:
        yield running


def refusal(lender, model, **changes):
    ownership = Ownership(model)
    fields = {"hub_id": None, "layout": ownership.layout(), "samples": ownership.samples(range(1))}
    fields |= {
        "layers": (0, 1),
        "last_cut": 1,
        "memory_bytes": 2**30,
        "silence_s": 30,
        "disabled": frozenset(),
    }
    fields |= {"quantize": None, "kv_bits": None, "deterministic": False, "wired_memory": None}
    connection = Link(lender.address, "test", 60)
    try:
        connection.send(Join(**fields | changes))
        while True:
            if isinstance(answer := connection.receive(), Refused):
                return answer.reason
            if isinstance(answer, Said) and hasattr(answer.events[-1], "message"):
                return answer.events[-1].message
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"names": ("tuned",)}, "has other weights than the server's copy"),
        ({"names": ("wider",)}, "tensors of other shapes or types"),
        ({"names": ("absent",)}, "no model named 'absent': its model folders have same, tuned, wider"),
        ({"names": ("same",), "memory_bytes": 2**50}, "of memory is free"),
    ],
)
def test_a_node_refuses_what_it_does_not_have(lender, steady, monkeypatch, changes, reason):
    monkeypatch.setenv("PACELINE_NODE_KEY", KEY)
    assert reason in refusal(lender, steady.llama, **changes)


def test_a_node_opens_no_path_that_it_is_sent(lender, steady, monkeypatch):
    monkeypatch.setenv("PACELINE_NODE_KEY", KEY)
    place = str(steady.llama)
    assert "no model named" in refusal(lender, steady.llama, names=(place, f"../{place}"), hub_id=place)


def test_a_node_does_nothing_without_the_key_and_the_same_version(lender, monkeypatch):
    assert lender.address.startswith("127.0.0.1:")
    monkeypatch.setenv("PACELINE_NODE_KEY", KEY[::-1])
    with pytest.raises(Unfit, match="has another PACELINE_NODE_KEY"):
        Link(lender.address, "", 30)
    for sent in (b"GET / HTTP/1.1\r\n\r\n", framed(link.Ping(1))):
        with socket.create_connection(("127.0.0.1", lender.port)) as stranger:
            stranger.sendall(sent)
            assert len(stranger.makefile("rb").read()) < 100  # a nonce, and perhaps a refusal
    monkeypatch.setenv("PACELINE_NODE_KEY", KEY)
    monkeypatch.setattr(link, "versions", lambda: "paceline 99")
    with pytest.raises(Unfit, match=r"runs paceline .*, and this machine paceline 99"):
        Link(lender.address, "", 30)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unreachable, match="not answered"):
        Link(f"127.0.0.1:{mute.getsockname()[1]}", "", 0.05)
    started = subprocess.run(
        [*PACELINE, "node"], env=os.environ | {"PACELINE_NODE_KEY": "x"}, capture_output=True
    )
    assert started.returncode == 2 and b"at least 16 characters" in started.stderr


def test_ranks_that_compute_in_other_types_are_refused_before_the_first_pass(tiny, kernels):
    with (
        in_one_process(tiny.llama, off=["cpu-kernels"]),
        pytest.raises(LoadError, match="computes in bfloat16"),
    ):
        Rig(tiny.llama, split=split_spec(1, 1))


def test_a_model_that_fits_stays_here_and_doctor_tells_where_it_would_go(lender, steady, tmp_path):
    flags, env = ["--model", str(steady.llama), "--node", lender.address], {"PACELINE_NODE_KEY": KEY}
    with serve(*flags, env=env) as server:
        [seen] = server.http.get("/admin/api/models").json()["nodes"]
        assert server.status()["machines"] == [] and seen["free"] and seen["round_trip_ms"]
    with pytest.raises(ConfigError, match=f"node {lender.address} has another PACELINE_NODE_KEY"):
        serve(*flags, env={"PACELINE_NODE_KEY": KEY[::-1]}).__enter__()
    env = (
        os.environ | env | {"PACELINE_HOME": str(tmp_path), "PACELINE_SPLIT": "always", "PACELINE_PORT": "0"}
    )
    said = subprocess.run([*PACELINE, "doctor", *flags], env=env, capture_output=True, text=True).stdout
    assert "a round trip takes" in said and f"{lender.address}: layers 1 to" in said, said
