"""Typed settings and what can be read from a checkpoint without MLX."""
