"""The user's own requests, from files."""

from collections.abc import Sequence
from pathlib import Path

from paceline.server.evals.client import Body
from paceline.server.evals.errors import EvalError
from paceline.server.evals.files import read_rows


def load_requests(paths: Sequence[Path]) -> list[Body]:
    """Each row is a chat request, a capture with one under `body`, or `{"prompt": ...}` for one user turn."""
    requests = []
    for path in paths:
        for number, row in enumerate(read_rows(path), 1):
            body = dict(row["body"] if isinstance(row.get("body"), dict) else row)
            if isinstance(prompt := body.pop("prompt", None), str):
                body.setdefault("messages", [{"role": "user", "content": prompt}])
            messages = body.get("messages")
            if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
                raise EvalError(f"{path}: item {number} has neither a list of `messages` nor a `prompt`")
            while messages and messages[-1].get("role") == "assistant":  # training data holds the answer
                messages.pop()
            if not messages:
                raise EvalError(f"{path}: item {number} has no message to answer")
            if limit := body.pop("max_completion_tokens", None):
                body["max_tokens"] = limit
            requests.append({k: v for k, v in body.items() if k not in ("model", "n") and v is not None})
    if paths and not requests:
        raise EvalError(f"{paths[0]} holds no requests")
    return requests
