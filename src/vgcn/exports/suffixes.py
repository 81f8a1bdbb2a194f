"""The file name suffixes of each kind of output."""

GEOTIFF_SUFFIXES = (".tif", ".tiff")
POLYGON_SUFFIXES = (".geojson", ".gpkg")
FIGURE_SUFFIXES = (".png", ".svg")
MAP_SUFFIXES = (*FIGURE_SUFFIXES, *GEOTIFF_SUFFIXES, *POLYGON_SUFFIXES)
INSTANCE_SUFFIXES = (".csv", *MAP_SUFFIXES)
