"""Objects in an image: their label map, measurements, files and graph."""
