"""Time and memory to train on 50 polygons on a slide and to segment it, at two slide sizes."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

import vgcn
from benchmarks.common import (
    format_duration,
    get_peak_memory,
    parse_arguments,
    print_header,
    print_row,
    run_in_new_process,
)
from benchmarks.slides import REGION_COUNT_BY_SIDE, TILE_SIDE, write_slide

POLYGON_COUNT = 50
RADIUS = 200  # In pixels.


def write_annotations(path, image, side):
    """Write discs at random positions as GeoJSON, labelled by the slide's brightness there."""
    period = np.array(image.shape[1::-1]) // TILE_SIDE * TILE_SIDE
    centres = np.random.default_rng(0).integers(RADIUS, side - RADIUS, (POLYGON_COUNT, 2))
    brightness = np.array(
        [
            image[max(y - 99, 0) : y + 99, max(x - 99, 0) : x + 99].mean()
            for x, y in centres % period
        ]
    )
    features = [
        {
            "type": "Feature",
            "properties": {"class": "light" if is_light else "dark"},
            "geometry": shapely.Point(centre).buffer(RADIUS).__geo_interface__,
        }
        for centre, is_light in zip(centres, brightness > np.median(brightness), strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def measure_slide(slide_path, annotation_path):
    """Return the region count, the seconds of training and of mapping, and the peak bytes."""
    start = time.perf_counter()
    model = vgcn.VGCNSegmenter(backbone="none", random_state=0).fit(slide_path, annotation_path)
    training_end = time.perf_counter()
    class_map = model.map(slide_path)
    class_map.save(slide_path.with_name("map.tif"))
    mapping_seconds = time.perf_counter() - training_end
    return len(class_map.probabilities), training_end - start, mapping_seconds, get_peak_memory()


def main():
    image = np.array(Image.open(*parse_arguments(__doc__, image="a large RGB image, to be tiled")))
    print_header(
        "Slide", "Regions", "Training", "Mapping to a GeoTIFF", "ns per pixel", "Peak memory"
    )
    for side in REGION_COUNT_BY_SIDE:
        with tempfile.TemporaryDirectory() as directory:
            write_slide(slide_path := Path(directory) / "slide.tif", image, side)
            write_annotations(annotation_path := slide_path.with_suffix(".geojson"), image, side)
            region_count, training_seconds, mapping_seconds, peak_bytes = run_in_new_process(
                measure_slide, slide_path, annotation_path
            )
        print_row(
            f"{side:,}x{side:,}",
            f"{region_count:,}",
            format_duration(training_seconds),
            format_duration(mapping_seconds),
            f"{1e9 * mapping_seconds / side**2:.0f}",
            f"{peak_bytes / 2**30:.2f} GiB",
        )


if __name__ == "__main__":
    main()
