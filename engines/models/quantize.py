"""Quantising unquantised weights at load."""

from mlx import nn

from paceline.config.packing import fragile
from paceline.engines.backends.protocol import Backend, Module

# A router's error changes which experts run, so it keeps 8 bits. A model's class may name more.
_ROUTERS = ("mlp.gate", "mlp.shared_expert_gate")


def least_bits(model: Module, path: str, layer: Module) -> int | None:
    """The fewest bits that one of the model's layers may take. None if it is not to be quantised."""
    if not hasattr(layer, "to_quantized") or "scales" in layer or layer.weight.shape[-1] % 32:
        return None
    advice = getattr(model, "quant_predicate", None)
    if not (advised := advice(path, layer) if advice else True):
        return None
    return 8 if (isinstance(advised, dict) and advised.get("bits", 0) > 4) or path.endswith(_ROUTERS) else 2


def quantize(module: Module, bits: int, backend: Backend) -> bool:
    """Quantise every layer whose width allows it, in place. False if there was none."""
    layers = dict(module.named_modules())
    least = {path: own for path, layer in layers.items() if (own := least_bits(module, path, layer))}
    weights = {path: layers[path].weight for path in least}
    for path, own in fragile({path: weight.shape for path, weight in weights.items()}).items():
        least[path] = max(least[path], own)

    def form(path: str, _: Module) -> dict[str, int] | bool:
        return path in least and {
            "group_size": 32 if weights[path].shape[-1] % 64 else 64,
            "bits": max(least[path], bits),
        }

    nn.quantize(module, class_predicate=form)
    for path, layer in module.named_modules():
        if path in weights:
            layer.weight, layer.scales, layer.biases = backend.quantize(
                weights[path], layer.group_size, layer.bits
            )
    return bool(weights)
