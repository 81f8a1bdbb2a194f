"""Measuring and exporting the objects of numbered masks: per image, and in large mosaics."""

import math
import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from skimage.measure import regionprops_table

import vgcn
from benchmarks import common
from vgcn.instances.components import find_components
from vgcn.io.source import ImageSource, Window
from vgcn.storage.run_length_encoding import RunLengthArray

TILE_SIDE = 256
OBJECT_COUNTS = 250_000, 1_000_000
PEER_PROPERTIES = """label centroid bbox area perimeter axis_major_length axis_minor_length
orientation eccentricity solidity intensity_mean""".split()  # noqa: SIM905


class RepeatedRowsSource(ImageSource):
    def __init__(self, pixels, height):
        self.pixels = pixels
        shape = height, *pixels.shape[1:]
        super().__init__(vgcn.ImageInfo("mosaic", shape[:2]), shape, pixels.dtype)

    def _read(self, rows, columns):
        return Window(self.pixels[np.array(rows) % TILE_SIDE, columns.start : columns.stop])


def load_tiles(directory):
    """Return the `InstanceMap` of each test image of `TILE_SIDE` squared, in RGB."""
    tiles = []
    for path in sorted(Path(directory, "images", "test").iterdir()):
        mask = vgcn.read_image(Path(directory, "masks", "test", f"{path.stem}.png"))[..., 0]
        if mask.shape == (TILE_SIDE, TILE_SIDE):
            image = np.broadcast_to(vgcn.read_image(path), (*mask.shape, 3)).copy()
            tiles.append(vgcn.InstanceMap.from_label_map(mask, image))
    return tiles


def make_mosaic(tiles, object_count):
    """Return a nearly square mosaic with its labels on disk, which repeats one row of tiles."""
    column_count = math.isqrt(int(object_count / np.mean(list(map(len, tiles)))))
    row = list(islice(cycle(tiles), column_count))
    offsets = np.cumsum([0, *map(len, row)], dtype=np.int32)
    ids = np.hstack(
        [
            (tile.label_map + offset) * (tile.labels >= 0)
            for tile, offset in zip(row, offsets[:-1], strict=True)
        ]
    )
    pixels = np.hstack([tile.source.read().pixels for tile in row])
    starts = range(0, object_count, offsets[-1])
    labels = RunLengthArray(np.where(ids, ids + (start - 1), -1) for start in starts)
    count, source = len(starts) * offsets[-1], RepeatedRowsSource(pixels, len(labels))
    return vgcn.InstanceMap(labels, np.zeros(count, int), np.ones(count), tiles[0].classes, source)


def time_mosaic(directory, object_count):
    """Return the size of a mosaic, and the seconds and peak bytes of each task on it."""
    tiles, results = load_tiles(directory), {}
    mosaic = make_mosaic(tiles, object_count)
    with tempfile.TemporaryDirectory() as output_directory:
        tasks = {
            "Connected components": lambda m: find_components(m.labels, np.ones((len(m), 1)), []),
            "`table`": lambda objects: objects.table,
            **{
                f"Saving `{suffix}`": lambda m, s=suffix: m.save(Path(output_directory, f"a{s}"))
                for suffix in (".csv", ".tif", ".geojson", ".gpkg")
            },
            "`to_pyg`": vgcn.InstanceMap.to_pyg,
        }
        for name, task in tasks.items():
            task(tiles[0])
            common.get_peak_memory(reset=True)
            results[name] = common.time_call(task, mosaic)[1], common.get_peak_memory()
    return f"{len(mosaic):,} objects in {mosaic.shape[1]:,}x{mosaic.shape[0]:,}", results


def main():
    (directory,) = common.parse_arguments(__doc__, data="images/test/ and masks/test/")
    tiles = load_tiles(directory)
    task = f"`table`, {np.mean(list(map(len, tiles))):.0f} objects in {TILE_SIDE}x{TILE_SIDE}"
    common.print_header(*common.COMPARISON_COLUMNS)
    common.compare_with_peers(
        {task: common.make_loop_runner(lambda tile: replace(tile).table, tiles)},
        {
            "scikit-image's `regionprops_table`": common.make_loop_runner(
                lambda t: regionprops_table(t.label_map, t.source.read().pixels, PEER_PROPERTIES),
                tiles,
            )
        },
        round_count=3,
    )
    columns = dict(common.run_in_new_process(time_mosaic, directory, n) for n in OBJECT_COUNTS)
    common.print_header("Time and peak memory", *columns)
    for name in next(iter(columns.values())):
        cells = (column[name] for column in columns.values())
        common.print_row(
            name, *(f"{common.format_duration(s)}, {peak / 2**30:.2f} GiB" for s, peak in cells)
        )


if __name__ == "__main__":
    main()
