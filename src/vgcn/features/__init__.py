"""Node and edge features of regions, organised as named blocks of columns."""
