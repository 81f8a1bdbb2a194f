"""Setting declarations. This package does not import NumPy, which keeps `vgcn --help` fast."""
