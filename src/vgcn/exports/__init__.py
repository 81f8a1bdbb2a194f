"""Writers of rasters and polygons for GIS programs, shared by class maps and instance maps."""
