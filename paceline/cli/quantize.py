"""`paceline quantize`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from paceline.cli.options import Config, positive


def quantize(
    model: Annotated[str, Option(help="An unquantised model: a Hub id or a folder.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, or that of a run to resume.")],
    bits: Annotated[
        float, Option(callback=positive, help="Bits for each weight, as a mean that includes the scales.")
    ] = 4.9,
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Text to calibrate on, or JSON Lines, JSON, CSV or Parquet with requests or a `text` field. "
            "By default, the model's recording if there is one. Built-in text is always added.",
        ),
    ] = None,
    minutes: Annotated[
        float | None, Option(callback=positive, help="Take about this long. More time gives a better result.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="How many CPU threads to use. By default, one a core.")
    ] = None,
    config: Config = None,
) -> None:
    """Make a smaller copy of a model that stays close to the original.

    It measures where bits matter, and spends them there. Ctrl-C stops, and the same command resumes.
    """
    # Before NumPy is imported. Idle BLAS threads would spin on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    from paceline.cli.comparing import open_model, save_qualities, show_qualities
    from paceline.cli.quantize_text import Text
    from paceline.cli.train_report import Display
    from paceline.config.load import load_settings
    from paceline.engines.offline.quantizing.job import Job, QuantizingError
    from paceline.server.chat.recording import recording_path

    settings, display = load_settings({"model": model, "threads": threads}, config), Display()
    served = open_model(settings, model)
    if served.path.is_file():
        raise QuantizingError(
            f"{served.path} is a GGUF file. Quantise the safetensors model that it was made from"
        )
    text = Text(served, display.say)
    theirs = text.read(data) if data else text.recorded(recording_path(settings.home, served.model_id))
    calibration, held_out = text.split(theirs)
    job = Job(
        model=served.path,
        output=output,
        bits=bits,
        calibration=calibration,
        held_out=held_out,
        text_given=bool(data),
        minutes=minutes,
        threads=settings.threads,
    )

    from paceline.engines.offline.quantizing.run import quantize as run  # MLX is slow to import

    with display.until_stopped():
        qualities = run(job, display)
    save_qualities(output / "quantization.json", served.model_id, qualities)
    show_qualities(served.model_id, qualities)
    typer.echo(f"The model is in {output}. To use it: paceline serve --model {shlex.quote(str(output))}")
