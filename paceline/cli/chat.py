"""`paceline chat`."""

import asyncio
import logging
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from paceline.cli.options import Config, DraftModel, Quantize, ServedModel, ServerKey, ServerUrl

if TYPE_CHECKING:
    from paceline.client.endpoint import Endpoint


def chat(
    prompt: Annotated[
        list[str] | None, Argument(metavar="[PROMPT]...", help="Answer this and exit. `-` is standard input.")
    ] = None,
    model: ServedModel = None,
    url: ServerUrl = None,
    api_key: ServerKey = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[
        float | None,
        Option(metavar="T", help="How random the answers are; 0 always takes the likeliest word."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="The most tokens that an answer may have.")
    ] = None,
    enable_thinking: Annotated[
        bool | None,
        Option("--enable-thinking/--no-enable-thinking", help="Let the model think before it answers."),
    ] = None,
    loop_guard: Annotated[
        bool | None,
        Option("--loop-guard/--no-loop-guard", help="End an answer that is stuck in a loop. Default: on."),
    ] = None,
    draft_model: DraftModel = None,
    quantize: Quantize = None,
    config: Config = None,
) -> None:
    """Talk to a model in the terminal."""
    from paceline.cli.connecting import connected
    from paceline.cli.conversation import Conversation
    from paceline.config.locations import is_hub_id
    from paceline.config.settings import ConfigError
    from paceline.server.pool import hub

    if prompt and not model and is_hub_id(prompt[0]) and hub.cached(prompt[0]):  # as `ollama run` takes it
        raise ConfigError(f"{prompt[0]} is a model, not a prompt. Use `paceline chat --model {prompt[0]}`")
    words = prompt or ([] if sys.stdin.isatty() else ["-"])
    text = " ".join(
        sys.stdin.buffer.read().decode(errors="replace") if word == "-" else word for word in words
    )
    if words and not text.strip():
        raise ConfigError("The prompt is empty. Leave it out to start a conversation")
    logging.getLogger("paceline").setLevel(logging.WARNING)

    with (
        asyncio.Runner() as runner,
        connected(
            runner,
            url=url,
            api_key=api_key,
            model=model,
            config=config,
            drafters=draft_model or (),
            quantize=quantize,
        ) as endpoint,
    ):
        if loop_guard is None and (not url or runner.run(_is_paceline(endpoint))):
            loop_guard = True
        fields = {"temperature": temperature, "max_tokens": max_tokens, "loop_guard": loop_guard}
        conversation = Conversation(runner, endpoint, system, fields, enable_thinking)
        if words:
            conversation.say(text)
        else:
            conversation.run()


async def _is_paceline(endpoint: "Endpoint") -> bool:
    """Another server may refuse a request that has a field of ours."""
    from paceline.client.errors import EvalError

    try:
        return any(entry.get("owned_by") == "paceline" for entry in await endpoint.models())
    except EvalError:
        return False
