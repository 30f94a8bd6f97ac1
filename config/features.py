"""The switches that `--disable` and `--ablate` name."""

from enum import StrEnum


class Feature(StrEnum):
    DFLASH = "dflash"
    MTP = "mtp"
    LOOKUP = "lookup"
    PREFIX_CACHE = "prefix-cache"
    DISK_CACHE = "disk-cache"
    BATCHING = "batching"
    CPU_KERNELS = "cpu-kernels"
