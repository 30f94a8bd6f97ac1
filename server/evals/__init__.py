"""Accuracy and speed benchmarks. Both are clients: they reach a server over HTTP, as any user does."""
