"""Voronoi diagrams and graph edges, computed from label maps and region centroids."""
