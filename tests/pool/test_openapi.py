"""Schemathesis on the server's own OpenAPI file. FUZZ_EXAMPLES=200 makes a thorough run of it."""

import os
from collections import Counter

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from tests.support.server import serve

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 4))


def aim(case, model):
    """Random names would nearly all end at a 404, before the code that is worth testing."""
    if isinstance(case.body, dict) and isinstance(case.body.get("model", ""), str):
        case.body["model"] = model
    if "model" in (case.path_parameters or {}) and not case.path.endswith("/unload"):
        case.path_parameters["model"] = model


def test_no_request_that_the_schema_allows_or_forbids_gets_a_500(tiny):
    statuses, failures = Counter(), []
    env = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": "hub", "PACELINE_MAX_TOKENS": 8}
    with serve("--model", tiny.hybrid, "--max-context", 512, env=env) as server:
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())

        def call(case):
            aim(case, server.model)
            reply = case.call(base_url=server.url, timeout=120, proxies={"http": ""})
            statuses[reply.status_code] += 1
            if reply.status_code >= 500 or b'"server_error"' in reply.content:
                failures.append((case.method, case.path, case.body, reply.text[-300:]))

        for result in schema.get_all_operations():
            operation = result.ok()
            has_input = operation.body or operation.path_parameters or operation.query
            modes = [GenerationMode.POSITIVE] + [GenerationMode.NEGATIVE] * bool(operation.body)
            count = EXAMPLES if operation.body else max(1, EXAMPLES // 10) if has_input else 1
            quiet = settings(
                max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
            )
            for mode in modes:
                quiet(given(operation.as_strategy(generation_mode=mode))(call))()

        print(f"{statuses.total()} requests: {dict(sorted(statuses.items()))}")
        assert not failures, f"{failures[:3]}\n{server.log()[-3000:]}"
        assert statuses[200] and statuses[400]
        assert server.status()["restarts"] == 0
        assert "Traceback" not in server.log()
