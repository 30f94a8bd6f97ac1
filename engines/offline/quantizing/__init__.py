"""`paceline quantize`: a calibrated checkpoint, made a layer at a time. docs/quantization.md has the method."""
