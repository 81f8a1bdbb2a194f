"""Atomic file output, the archive format, and memory-mapped arrays."""
