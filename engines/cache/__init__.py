"""The prefix cache: what earlier prompts computed, in memory and on disk."""

from paceline.engines.cache.disk import DiskCache
from paceline.engines.cache.prefix import PrefixCache

__all__ = ["DiskCache", "PrefixCache"]
