"""Three designs go by the name of multi-token prediction. This hands a checkpoint to its own module."""

from typing import Any, cast

from paceline.config.checkpoint import Checkpoint
from paceline.config.drafters import ASSISTANTS, NEXTN_LAYER
from paceline.engines.backends.protocol import Module
from paceline.engines.drafters import assistant, mtp, nextn
from paceline.engines.drafters.base import Drafter
from paceline.engines.drafters.loading import Builder
from paceline.engines.drafters.mtp_weights import OWN_TYPE, QWEN_TYPE
from paceline.engines.drafters.source import DrafterSource
from paceline.engines.models.base import Ends


def _form(source: DrafterSource) -> Builder:
    family = source.config.get("model_type")
    return cast(
        Builder, mtp if family in (QWEN_TYPE, OWN_TYPE) else assistant if family in ASSISTANTS else nextn
    )


def open_module(source: DrafterSource, ends: Ends) -> Module:
    return _form(source).open_module(source, ends)


def open_inside(target: Checkpoint) -> DrafterSource:
    as_layer = any(NEXTN_LAYER.fullmatch(tensor.name) for tensor in target.tensors)
    return (nextn.open_inside if as_layer else mtp.open_inside)(target)


def build(name: str, identity: str, module: Module, source: DrafterSource, *rest: Any) -> Drafter:
    return _form(source).build(name, identity, module, source, *rest)
