import pytest

from paceline.engines.cpu import KernelsUnavailable, load_backend


@pytest.fixture(scope="session")
def exact():
    """For tests of byte-equality, which only the CPU kernels promise."""
    import mlx.core as mx

    if mx.default_device() != mx.cpu:
        pytest.skip("a GPU rounds differently at each width")
    try:
        load_backend(None)
    except KernelsUnavailable as error:
        pytest.fail(f"the CPU kernels are needed: {error}")
