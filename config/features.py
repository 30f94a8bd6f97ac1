"""The switches that `--disable` and `--ablate` name: each kind of drafter, and these."""

from enum import StrEnum

from paceline.config.drafters import kind_names


class Feature(StrEnum):
    LOOKUP = "lookup"
    PREFIX_CACHE = "prefix-cache"
    DISK_CACHE = "disk-cache"
    BATCHING = "batching"
    CPU_KERNELS = "cpu-kernels"
    SPARSE_PREFILL = "sparse-prefill"


def switches() -> list[str]:
    return [*kind_names(), *map(str, Feature)]


def drafting_switches() -> list[str]:
    return [*kind_names(), str(Feature.LOOKUP)]
