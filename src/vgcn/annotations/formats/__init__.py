"""One reader for each named annotation format, and the registry of them."""
