"""`paceline quantize`: a calibrated checkpoint, a layer at a time. docs/architecture.md has the method."""
