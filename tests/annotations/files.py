"""Write small images, masks and vector files, and rasterize loaded annotations."""

import json

import numpy as np
import rasterio
import shapely
from PIL import Image

from vgcn.io.images import open_source

UTM_CRS = "EPSG:32633"
UTM_TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def write_image(path, pixels, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    image.save(path, **options)
    return path


def write_photo(path, height=24, width=32):
    return write_image(path, np.full((height, width, 3), 90))


def make_stripes(*values, height=24, width=32):
    """Return vertical stripes of equal width, one per value. A value may be a colour."""
    return np.array(values)[np.tile(np.arange(width) * len(values) // width, (height, 1))]


def write_geotiff(path, pixels, transform=UTM_TRANSFORM, crs=UTM_CRS, colours=None, **options):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, bands.dtype, **options
    ) as file:
        file.write(bands)
        if colours:
            file.write_colormap(1, colours)
    return path


def write_json(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record))
    return path


def write_geojson(path, *shapes):
    """Write ``shapes``, each a pair of a geometry and its class or dict of properties."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(geometry),
            "properties": properties if isinstance(properties, dict) else {"class": properties},
        }
        for geometry, properties in shapes
    ]
    return write_json(path, {"type": "FeatureCollection", "features": features})


def rasterize_annotation(dataset, index=0):
    source = open_source(dataset.images[index])
    return dataset.annotations[index].rasterize_window(source, *map(range, source.shape[:2]))


def rasterize_labels(dataset, index=0):
    return rasterize_annotation(dataset, index).labels


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def rasterize_names(dataset, index=0):
    """Return the class name of each pixel, with "" for unlabelled."""
    return np.array([*map(str, dataset.legend.classes), ""])[rasterize_labels(dataset, index)]


def paint_names(default, *boxes, shape=(24, 32)):
    """Return ``default`` with each (name, left, top, right, bottom) painted over it in order."""
    names = np.full(shape, default, "U32")
    for name, left, top, right, bottom in boxes:
        names[top:bottom, left:right] = name
    return names


def get_skipped_counts(dataset):
    return {
        f"{item['kind']} {item['reason']}": item["count"] for item in dataset.summary["skipped"]
    }
