"""How each coding agent is pointed at a server for one run, by variables and flags alone."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.config.settings import ConfigError

Variables = dict[str, str]
Invocation = tuple[list[str], Variables]  # the arguments, and the whole environment

_PROVIDER = "paceline"
# Not PACELINE_API_KEY, which a `paceline` that the agent runs would take for its own setting.
_CODEX_KEY = "CODEX_PACELINE_KEY"
# Whatever picks another provider, model or account. All that are needed are set again.
_CLAUDE_ROUTING = re.compile(
    r"ANTHROPIC_(API_KEY|CUSTOM_HEADERS|UNIX_SOCKET|PROFILE|\w*MODEL\w*)|CLAUDE_CODE_OAUTH_TOKEN"
    r"|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|GATEWAY|ANTHROPIC_\w+)"
)
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    "CLAUDE_CODE_SUBAGENT_MODEL",
)


@dataclass(frozen=True)
class Connection:
    url: str  # without /v1
    key: str = field(repr=False)
    model: str
    context: int

    @property
    def output(self) -> int:
        """Agents keep this much of the context free, and their own 32,000 would be all of a small one."""
        return min(32_000, self.context // 4)


@dataclass(frozen=True)
class Agent:
    title: str
    package: str  # on npm
    least_context: int  # below this its instructions and tools leave little room to work
    invoke: Callable[[Connection, Sequence[str], Mapping[str, str]], Invocation]


def _claude(to: Connection, arguments: Sequence[str], inherited: Mapping[str, str]) -> Invocation:
    kept = {name: value for name, value in inherited.items() if not _CLAUDE_ROUTING.fullmatch(name)}
    ours = dict.fromkeys(_CLAUDE_MODELS, to.model) | {
        "ANTHROPIC_BASE_URL": to.url,
        "ANTHROPIC_AUTH_TOKEN": to.key,
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or the `env` of a settings.json would win over these
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.context),
        # With an Opus of our naming, Claude Code would rewrite "opus" in settings.json as "opus[1m]".
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
    }
    defaults = {
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(to.output),
        # Both would change the top of the prompt between turns, and so defeat the prefix cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "ENABLE_TOOL_SEARCH": "false",
    }
    return list(arguments), defaults | kept | ours


def _codex(to: Connection, arguments: Sequence[str], inherited: Mapping[str, str]) -> Invocation:
    provider = {
        "name": "Paceline",
        "base_url": f"{to.url}/v1",
        "wire_api": "responses",
        "env_key": _CODEX_KEY,
    }
    settings = {
        "model": to.model,
        "model_provider": _PROVIDER,
        "model_context_window": to.context,
        "web_search": "disabled",  # a tool that only OpenAI's servers run
        **{f"model_providers.{_PROVIDER}.{key}": value for key, value in provider.items()},
    }
    ours = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    theirs, rest = _codex_overrides(arguments)
    flags = [word for override in (*ours, *theirs) for word in ("-c", override)]
    return [*flags, *rest], {**inherited, _CODEX_KEY: to.key}


def _codex_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The user's overrides, and the other arguments.

    One `-c` after a subcommand makes Codex drop all before it, and so turn to OpenAI. They must go together.
    """
    overrides, rest, words = [], list[str](), iter(arguments)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word in ("-c", "--config"):
            if (value := next(words, None)) is None:
                raise ConfigError(f"Codex's {word} needs a KEY=VALUE after it")
            overrides.append(value)
        elif joined := re.fullmatch(r"(?:--config=|-c=?)(.+)", word, re.DOTALL):
            overrides.append(joined[1])
        else:
            rest.append(word)
    return overrides, rest


def _opencode(to: Connection, arguments: Sequence[str], inherited: Mapping[str, str]) -> Invocation:
    variable, model = "OPENCODE_CONFIG_CONTENT", f"{_PROVIDER}/{to.model}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Paceline",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": to.key},
        "models": {to.model: {"limit": {"context": to.context, "output": to.output}}},
    }
    ours = {
        "model": model,
        "small_model": model,
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }
    try:
        config = json.loads(inherited.get(variable) or "{}") | ours
    except (ValueError, TypeError):
        raise ConfigError(f"{variable} must be a plain JSON object, or be unset") from None
    return list(arguments), {**inherited, variable: json.dumps(config)}


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 64_000, _claude),
    "codex": Agent("Codex", "@openai/codex", 32_000, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 32_000, _opencode),
}
