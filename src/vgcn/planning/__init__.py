"""Deciding what to train: rules on the dataset fingerprint, and trials on held-out data."""
