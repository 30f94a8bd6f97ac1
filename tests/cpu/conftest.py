import platform
import sys

import mlx.core as mx
import pytest

from paceline.engines.backends.cpu import load_backend
from paceline.engines.backends.cpu.device import ISA_VARIABLE, instruction_sets
from paceline.engines.backends.stock import StockBackend


@pytest.fixture(autouse=True)
def on_a_linux_cpu():
    if sys.platform != "linux" or mx.default_device() != mx.cpu:
        pytest.skip("the kernels are for Linux CPUs")
    mx.random.seed(0)


@pytest.fixture(
    params=["avx512", "avx512vnni", "avx512bw", "avx2", "portable"]
    if platform.machine() == "x86_64"
    else ["neon", "portable"]
)
def isa(request, monkeypatch, on_a_linux_cpu):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor does not run {request.param}")
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture
def backend(isa):
    return load_backend(3)


@pytest.fixture
def stock():
    return StockBackend()
