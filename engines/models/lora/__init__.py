"""LoRA adapters: each row of a pass may have its own, on the one copy of the weights."""
