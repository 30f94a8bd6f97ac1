"""Acts as the coding agent that it is named after: it finds the server as that one would, and asks it."""

import json
import os
import sys
import tomllib
import urllib.request
from pathlib import Path

name, arguments, env = Path(sys.argv[0]).name, sys.argv[1:], os.environ
body = {"messages": [{"role": "user", "content": "Hello"}]}
if name == "claude":
    url, key = env["ANTHROPIC_BASE_URL"] + "/v1/messages", env["ANTHROPIC_AUTH_TOKEN"]
    model, context = env["ANTHROPIC_MODEL"], int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
elif name == "codex":
    config = tomllib.loads("\n".join(arguments[at + 1] for at, word in enumerate(arguments) if word == "-c"))
    provider = config["model_providers"][config["model_provider"]]
    url, key, body = (
        f"{provider['base_url']}/{provider['wire_api']}",
        env[provider["env_key"]],
        {"input": "Hi"},
    )
    model, context = config["model"], config["model_context_window"]
else:
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    provider_name, _, model = config["model"].partition("/")
    provider = config["provider"][provider_name]
    url, key = provider["options"]["baseURL"] + "/chat/completions", provider["options"]["apiKey"]
    context = provider["models"][model]["limit"]["context"]

data = json.dumps(body | {"model": model}).encode()
with urllib.request.urlopen(urllib.request.Request(url, data, {"Authorization": f"Bearer {key}"})) as reply:
    seen = {"arguments": arguments, "env": dict(env), "context": context, "reply": reply.read().decode()}
Path("seen.json").write_text(json.dumps(seen))
if "--interrupt" in arguments:  # the first as a terminal would send it, the second as `kill` would
    import signal

    os.kill(os.getppid(), signal.SIGINT)
    os.kill(os.getppid(), signal.SIGTERM)
    signal.pause()
sys.exit(7)
