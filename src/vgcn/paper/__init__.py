"""The paper's experiments, which `vgcn reproduce` runs."""
