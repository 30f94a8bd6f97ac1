"""Vector kernels for Linux CPUs, where stock MLX is scalar. This imports even if they were not built."""

from paceline.engines.backend import Backend
from paceline.engines.cpu.device import KernelsUnavailable, open_device
from paceline.engines.cpu.products import matmul

__all__ = ["KernelsUnavailable", "load_backend", "matmul"]


def load_backend(threads: int | None = None) -> Backend:
    """With no count, one thread for each core that this process may use."""
    device = open_device(threads)
    from paceline.engines.cpu.backend import CpuBackend  # needs the extension

    return CpuBackend(device)
