"""Whatever proposes tokens: DFlash, MTP and lookup, and the checkpoints that the first two come in."""
