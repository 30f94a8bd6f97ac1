"""`paceline node`."""

import logging
from typing import Annotated

from typer import Option

from paceline.cli.options import Config, ModelDir

log = logging.getLogger(__name__)


def node(
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="An IPv4 address of this machine. Default: 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="The port to listen on. Default: 8100. 0 is any free port.")
    ] = None,
    model_dir: ModelDir = None,
    memory_bytes: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The memory to lend, such as 24GiB. Default: 75% of the machine's, or Metal's limit.",
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Lend this machine's memory to `paceline serve --node`, for a model too large for one.

    Both read a shared secret from PACELINE_NODE_KEY. Use it on a trusted network or a cable only.
    """
    import asyncio
    import socket

    from paceline.config.load import load_settings
    from paceline.config.settings import ConfigError
    from paceline.config.values import format_bytes
    from paceline.engines.split.link import node_key
    from paceline.server.guards.access import is_loopback
    from paceline.server.listener import listen
    from paceline.server.node.daemon import Node
    from paceline.server.pool.memory import default_budget, excess

    key = node_key()
    flags = {"node_host": host, "node_port": port, "model_dir": model_dir, "memory_bytes": memory_bytes}
    settings = load_settings(flags, config)
    logging.getLogger("paceline").setLevel(settings.log_level.upper())
    if missing := next((folder for folder in settings.model_dir if not folder.is_dir()), None):
        raise ConfigError(f"model_dir: {missing} is not a folder")
    budget = default_budget() if settings.memory_bytes is None else settings.memory_bytes
    if warning := excess(budget):
        log.warning("%s", warning)
    with listen(settings.node_host, settings.node_port) as listener:
        if listener.family != socket.AF_INET:
            raise ConfigError(f"{settings.node_host} is no IPv4 address, and MLX's ring knows no other kind")
        bound, number = listener.getsockname()
        if is_loopback(bound):
            log.info("Only this machine can reach the node; --host ADDRESS lets others in")
        address = f"{socket.gethostname() if bound == '0.0.0.0' else bound}:{number}"
        print(
            f"This node lends {format_bytes(budget)}. Use it with: paceline serve --node {address}",
            flush=True,
        )
        asyncio.run(Node(settings, key, budget).serve(listener))
