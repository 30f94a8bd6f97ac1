"""`paceline quantize`: a calibrated checkpoint, a layer at a time. docs/quantization.md has the method."""
