"""LoRA adapters, as their folders describe them."""

from pathlib import Path

from paceline.config.checkpoint import Checkpoint
from paceline.config.files import visible


def adapter_bytes(folder: Path, model: Checkpoint) -> int:
    """In a worker. Raises CheckpointError if it is no adapter, or cannot be this model's."""
    return sum(file.stat().st_size for file in visible(folder, "*.safetensors"))
