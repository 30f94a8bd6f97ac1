"""Running a model a layer at a time."""

import gc

import mlx.core as mx

from paceline.engines.backends.choice import choose_backend
from paceline.engines.models.base import tensors
from paceline.engines.models.source import open_source
from paceline.engines.offline.quantizing.walk import Walk


def test_a_released_layers_weights_are_freed_whenever_the_collector_last_ran(tiny, monkeypatch):
    gc.collect()
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    gc.disable()
    try:
        walk = Walk(open_source(tiny.llama), choose_backend(kernels=True, threads=None, warn=print))
        layer = walk.layers[1]
        mx.eval(layer.parameters())
        size, held = sum(x.nbytes for x in tensors(layer.parameters()).values()), mx.get_active_memory()
        walk.release(layer)
        assert held - mx.get_active_memory() > 0.9 * size
    finally:
        gc.enable()
