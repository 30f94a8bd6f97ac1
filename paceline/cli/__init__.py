"""The `paceline` program. Each command is a module here, with a function or a Typer app of its own name.

Only the module of the command that was asked for is imported, and it imports what is slow inside its
function, so that `--help` and a server's start stay quick.
"""

import importlib
import sys
from typing import Annotated

import typer

from paceline import __version__

COMMANDS = [
    "serve",
    "chat",
    "launch",
    "pull",
    "models",
    "ps",
    "rm",
    "doctor",
    "config",
    "bench",
    "eval",
    "train",
    "forget",
    "quantize",
    "node",
]
_JOBS = {
    "pull",
    "bench",
    "eval",
    "train",
    "quantize",
    "node",
}  # that may run for hours with nobody at the keyboard
_FROM_OLLAMA = {
    "run": "Use `paceline chat --model NAME`",
    "list": "Use `paceline models`",
    "ls": "Use `paceline models`",
    "show": "`paceline models` describes every model, and the dashboard shows its settings",
    "stop": "Unload a model in the dashboard, at /admin",
    "create": "For a model with settings of its own, make a profile in the dashboard, at /admin",
    "cp": "For a second name, give the model an alias in the dashboard, at /admin",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"paceline {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible inference server on MLX whose answers survive crashes."""


def main() -> None:
    from paceline.cli.logs import set_up_logging
    from paceline.config.machine import stay_awake
    from paceline.config.settings import ConfigError

    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for name in [name for name in COMMANDS if name in sys.argv[1:2]] or COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = getattr(module, name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=getattr(module, "Command", None))(command)

    set_up_logging()
    if _JOBS & {*sys.argv[1:2]}:
        stay_awake()
    try:
        if advice := _FROM_OLLAMA.get("".join(sys.argv[1:2])):
            raise ConfigError(f"`{sys.argv[1]}` is a command of Ollama's. {advice}")
        app(prog_name="paceline")
    except ConfigError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
