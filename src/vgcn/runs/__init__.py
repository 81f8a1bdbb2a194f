"""A run: split a dataset, train, test, and record it all in a directory."""
