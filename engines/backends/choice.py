"""Choosing the backend for this machine."""

from collections.abc import Callable

import mlx.core as mx

from paceline.engines.backends.protocol import Backend
from paceline.engines.backends.stock import StockBackend


def choose_backend(*, kernels: bool, threads: int | None, warn: Callable[[str], None]) -> Backend:
    if kernels and mx.default_device() == mx.cpu:
        from paceline.engines.backends.cpu import KernelsUnavailable, load_backend

        try:
            return load_backend(threads)
        except KernelsUnavailable as error:
            warn(
                "running on stock MLX, which is very slow on a CPU. Paceline's own fast code for "
                f"processors, the CPU kernels, cannot be used: {error}"
            )
    if threads is not None:
        warn(f"threads={threads} has no effect: it applies to the CPU kernels, which are not in use")
    return StockBackend()
