"""What a quantising run is given, and what it reports. This module imports no MLX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from paceline.config.settings import ConfigError

Tokens = Sequence[int]
SEQUENCE_TOKENS = 512
USUAL_SEQUENCES, MOST_SEQUENCES = 32, 128  # to calibrate on


class QuantizingError(ConfigError):
    pass


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Path
    output: Path
    bits: float  # for each stored weight
    calibration: Sequence[Tokens]  # the best first: a short run takes only so many
    held_out: Sequence[Tokens]
    text_given: bool = True  # else a run resumes on the text that it began with, as a recording grows
    minutes: float | None = None
    threads: int | None = None


class Quality(NamedTuple):
    """Of one checkpoint, against a reference."""

    name: str
    size: int  # bytes of weights
    bits: float
    kl: float  # the mean, in nats
    kl_error: float  # its standard error
    kl_99: float  # that percentile
    agreement: float  # the share of tokens at which both would choose the same
    perplexity_ratio: float
    tokens: int
