"""Loading of labelled image datasets, duplicate detection, and splitting."""
