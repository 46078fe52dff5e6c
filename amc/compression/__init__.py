"""Smaller files: weight-level pruning, quantization and the packed `.amcz` format."""
