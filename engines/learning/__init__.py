"""`serve --learn`: the worker keeps its answers, and another process trains a drafter on them."""
