"""Graph construction, `Graph`, `GraphSet`, their file format and their exports."""
