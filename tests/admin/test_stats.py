"""The counters, their Prometheus form, and the request log."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import until

CHAT = {"model": "tiny-hybrid", "messages": [{"role": "user", "content": "A private matter. " * 8}]}


def stats(server, **query):
    return server.http.get("/admin/api/stats", params=query).json()


def idle(server):
    return until(lambda: (now := stats(server))["running"] + now["waiting"] == 0 and now)


def test_counters_equal_the_usage_of_the_replies_and_the_log_holds_no_text(server):
    before, lines = idle(server), server.log().count(" request model=")
    body = CHAT | {"max_tokens": 24, "logit_bias": {"70": 100}}  # a repeated token, which lookup drafts
    replies = [server.http.post("/v1/chat/completions", json=body).json() for _ in range(2)]
    assert server.http.post("/v1/completions", json={"model": "private", "prompt": "x"}).status_code == 404
    after = idle(server)

    def grown(key):
        return after[key] - before[key]

    usage = [reply["usage"] for reply in replies]
    assert grown("requests") == 3
    assert grown("output_tokens") == sum(u["completion_tokens"] for u in usage)
    assert grown("prompt_tokens") == sum(u["prompt_tokens"] for u in usage)
    assert grown("cached_tokens") == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usage) > 0
    assert after["models"]["tiny-hybrid"]["drafters"]["lookup"]["tokens_per_round"] > 1
    assert after["memory_bytes"] > after["models"]["tiny-hybrid"]["memory_bytes"] > 0
    assert server.log().count(" request model=") == lines + 3
    assert "outcome=error:404" in server.log()
    assert "private" not in server.log() + server.http.get("/metrics").text


def test_a_request_counts_while_it_runs_and_after_its_client_leaves(server):
    before = idle(server)
    endless = CHAT | {"stream": True, "ignore_eos": True, "n": 8}
    with server.http.stream("POST", "/v1/chat/completions", json=endless):
        during = until(lambda: (now := stats(server))["output_tokens"] > before["output_tokens"] and now)
        assert (during["running"], during["requests"]) == (1, before["requests"])
    after = idle(server)
    assert after["output_tokens"] >= during["output_tokens"]
    assert after["outcomes"]["cancelled"] == before["outcomes"].get("cancelled", 0) + 1
    until(lambda: any(point["tokens_per_second"] for point in stats(server, history=120)["history"]))


def test_prometheus_reads_the_same_counters(server):
    server.http.post("/v1/chat/completions", json=CHAT | {"max_tokens": 2})
    now = idle(server)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(
            s.value for s in samples if s.name == f"paceline_{name}" and labels.items() <= s.labels.items()
        )

    assert total("output_tokens_total") == now["output_tokens"]
    assert total("requests_total") == total("request_seconds_bucket", le="+Inf") == now["requests"]
    assert total("first_token_seconds_sum") > 0
    assert total("model_ready", model="tiny-hybrid") == 1


@pytest.mark.parametrize(
    "path", ["/metrics", "/admin", "/admin/api/stats", "/admin/api/bench/accuracy/queue"]
)
def test_the_key_guards_it_all(server, path):
    assert httpx.get(server.url + path, trust_env=False).status_code == 401
    assert server.http.get(path).status_code == 200
