"""The FastAPI process. It never runs MLX."""
