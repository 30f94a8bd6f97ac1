"""`paceline serve`."""

import functools
import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from paceline.cli.options import ChatTemplate, DraftModel, Node, Quantize
from paceline.config.drafters import kind_names
from paceline.config.features import switches

log = logging.getLogger(__name__)


def serve(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help="The model to load at start: OWNER/NAME[:TAG] on Hugging Face, a folder, a GGUF file,"
            " or the name of one that Ollama has pulled.",
        ),
    ] = None,
    model_dir: Annotated[
        list[str] | None, Option(metavar="DIR", help="A folder of models, loaded on demand. Repeatable.")
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The settings file, in TOML or llama.cpp's models.ini."
            " Default: paceline.toml, here or in PACELINE_HOME.",
        ),
    ] = None,
    host: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1, this machine only."),
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="The port to listen on. Default: 8000. 0 is any free port.")
    ] = None,
    mmproj: Annotated[
        str | None,
        Option(
            metavar="FILE|none",
            help="The file that lets a GGUF model see images. Default: the one beside it.",
        ),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="DIR", help="A LoRA adapter for --model, served under its folder's name. Repeatable."),
    ] = None,
    draft_model: DraftModel = None,
    draft_kind: Annotated[
        str | None,
        Option(
            metavar="|".join(kind_names()), help="The kind of --draft-model. Default: what its files say."
        ),
    ] = None,
    draft_tokens: Annotated[
        str | None,
        Option(
            metavar="auto|N",
            help="How many tokens to guess at a time. Default: auto, as many as prove fastest.",
        ),
    ] = None,
    learn: Annotated[
        bool | None,
        Option(
            "--learn/--no-learn",
            help="Train a drafter on your traffic while idle. It keeps prompts and answers on disk.",
        ),
    ] = None,
    sparse_prefill: Annotated[
        bool | None,
        Option(
            "--sparse-prefill/--no-sparse-prefill",
            help="Read only what a smaller --draft-model picks of a long prompt. It changes answers.",
        ),
    ] = None,
    sparse_prefill_keep: Annotated[
        float | None,
        Option(metavar="SHARE", help="The share of a prompt that --sparse-prefill reads. Default: 0.2."),
    ] = None,
    sparse_prefill_threshold: Annotated[
        int | None,
        Option(metavar="N", help="Use --sparse-prefill from this many uncached tokens. Default: 4096."),
    ] = None,
    enable_thinking: Annotated[
        bool | None,
        Option(
            "--enable-thinking/--no-enable-thinking",
            help="Let the model think first, unless a request says otherwise. Default: the model's own way.",
        ),
    ] = None,
    loop_guard: Annotated[
        bool | None,
        Option("--loop-guard/--no-loop-guard", help="End an answer that is stuck in a loop. Default: off."),
    ] = None,
    chat_template: ChatTemplate = None,
    system_prompt: Annotated[
        str | None, Option(metavar="TEXT", help="The system message for conversations that have none.")
    ] = None,
    stop: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A stop string, for requests that have none. Repeatable."),
    ] = None,
    seed: Annotated[
        int | None,
        Option(metavar="N", help="The seed for requests that have none. Default: -1, a random one."),
    ] = None,
    quantize: Quantize = None,
    kv_bits: Annotated[
        str | None,
        Option(metavar="4|8", help="Quantise the key-value cache, so that a context takes less memory."),
    ] = None,
    key_bits: Annotated[
        str | None, Option(metavar="4|5|6|8|16", help="The bits for the cache's keys, in place of --kv-bits.")
    ] = None,
    value_bits: Annotated[
        str | None,
        Option(metavar="4|5|6|8|16", help="The bits for the cache's values, in place of --kv-bits."),
    ] = None,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", help="Require this key on every route but /health. Or set PACELINE_API_KEY."),
    ] = None,
    disable: Annotated[
        list[str] | None,
        Option(metavar="FEATURE", help=f"Turn off one of {', '.join(switches())}. Repeatable."),
    ] = None,
    max_context: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The context size: tokens of prompt and answer. Default: the model's, if it fits.",
        ),
    ] = None,
    max_parallel: Annotated[
        int | None, Option(metavar="N", help="How many requests run at once. Default: 8.")
    ] = None,
    memory_bytes: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The memory for all models, such as 24GiB. Default: 75% of the machine's, or Metal's limit.",
        ),
    ] = None,
    node: Node = None,
    split: Annotated[
        str | None,
        Option(
            metavar="auto|always|never",
            help="Whether to split the model over the nodes. Default: auto, if it does not fit here.",
        ),
    ] = None,
    deterministic: Annotated[
        bool | None, Option("--deterministic", help="Make a seed repeat on a GPU too, at a cost in speed.")
    ] = None,
    wired_memory: Annotated[
        bool | None,
        Option(
            "--wired-memory/--no-wired-memory",
            help="On macOS, keep the weights from being paged out. Default: on.",
        ),
    ] = None,
    allow_code_execution: Annotated[
        bool | None, Option("--allow-code-execution", help="Let benchmark jobs run the code a model writes.")
    ] = None,
    log_level: Annotated[str | None, Option(metavar="LEVEL", help="debug, info, warning or error.")] = None,
    parent: Annotated[int | None, Option(hidden=True, help="Exit when this parent process does.")] = None,
    alone: Annotated[bool, Option("--alone", hidden=True, help="Leave out the other models.")] = False,
    keep_nothing: Annotated[bool, Option("--keep-nothing", hidden=True, help="For a benchmark.")] = False,
) -> None:
    """Serve models over the APIs of OpenAI, Anthropic and Ollama.

    Settings come from flags, then PACELINE_* variables, then paceline.toml.
    """
    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError, Settings
    from paceline.server.listener import allow_many_connections, answering_503, listen, url_of
    from paceline.server.pool import Pool, hub
    from paceline.server.pool.catalog import Catalog
    from paceline.server.pool.sections import keeping_nothing, only_default
    from paceline.server.pool.templates import check_templates

    if model and len(model) > 1:
        raise ConfigError("--model is given more than once; for several models use --model-dir or --config")
    flags = {
        key: value for key, value in context.params.items() if key in Settings.model_fields and value != ()
    }
    settings = load_settings(flags | {"model": model[0] if model else None}, config)
    if alone:
        settings = only_default(settings)
    if keep_nothing:
        if learn:
            raise ConfigError("A benchmark's own server does not learn. Give --url of one that has learnt")
        settings = keeping_nothing(settings)
    check_templates(settings)
    logging.getLogger("paceline").setLevel(settings.log_level.upper())
    if settings.log_level == "debug":
        logging.getLogger("uvicorn").setLevel(logging.INFO)

    # Until it serves there is nothing to drain, and a normal exit would wait for downloads to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hub.abandon)
    allow_many_connections()
    listener = listen(settings.host, settings.port)

    @functools.cache
    def announce() -> None:
        """Once, and not before a refusal that needs no download: scripts read the port from this line."""
        print(f"Listening on {url_of(listener)}", flush=True)
        bound = listener.getsockname()[0]
        if settings.api_key is None and not bound.startswith("127.") and bound != "::1":
            log.warning("Anyone who can reach %s can use the models; --api-key prevents that", settings.host)

    def fetch(location: str) -> Path:
        if found := hub.find(location):
            return found
        announce()
        with answering_503(listener):
            return hub.complete(location)

    def suggest(catalog: Catalog) -> None:
        for entry in catalog.entries.values():
            if (entry.options.preload or entry.options.pinned) and (sentence := catalog.suggestion(entry)):
                log.info("%s", sentence)

    pool = Pool(settings, fetch)
    announce()
    threading.Thread(target=suggest, args=(pool.catalog,), daemon=True).start()  # it looks through the disk
    try:
        from paceline.server.run import run  # only now, so that the first worker's imports run beside it

        if not run(settings, pool, listener, parent):
            raise typer.Exit(1)
    finally:
        pool.spare.discard()
