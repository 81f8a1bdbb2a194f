"""Synthetic test images, file writers and simple reference implementations."""

import json

import av
import numpy as np
import rasterio
import tifffile
from hypothesis import strategies as st
from scipy.spatial import KDTree
from skimage.measure import label


def make_blob_image(height=28, width=28, channels=3, seed=0):
    """Return an HxWxC uint8 image of six Voronoi cells with rng colours and uniform noise."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    sites = rng.uniform(0, (width, height), (6, 2))
    cell_indices = np.argmin(
        (x[..., None] - sites[:, 0]) ** 2 + (y[..., None] - sites[:, 1]) ** 2, -1
    )
    colours = rng.uniform(20, 235, (6, channels))
    return (colours[cell_indices] + rng.uniform(-15, 15, (height, width, channels))).astype(
        np.uint8
    )


def make_bar_dataset(image_count, size=16, seed=0):
    """Return NxHxW uint8 images of one bright bar, and labels: 0 horizontal, 1 vertical."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 40, (image_count, size, size), dtype=np.uint8)
    labels = np.arange(image_count) % 2
    for image, is_vertical in zip(images, labels, strict=True):
        start = rng.integers(size // 2 - 3, size // 2 + 1)
        (image.T if is_vertical else image)[start : start + 3] += 200
    return images, labels


def count_connected_components(labels):
    """Return the total number of 4-connected components of all regions."""
    return label(labels, background=-1, connectivity=1).max()


def compute_boundary_lengths(labels, corners=True):
    """Map each pair of adjacent regions to the number of pixel sides that they share."""
    lengths = {}
    height, width = labels.shape
    for y, x in np.ndindex(height, width):
        for dy, dx in [(0, 1), (1, 0), *([(1, 1), (1, -1)] if corners else [])]:
            if y + dy < height and 0 <= x + dx < width:
                a, b = sorted((int(labels[y, x]), int(labels[y + dy, x + dx])))
                if 0 <= a < b:
                    lengths[a, b] = lengths.get((a, b), 0) + (dx == 0 or dy == 0)
    return lengths


@st.composite
def generate_segmentation_cases(draw):
    """Draw a small image of any shape and dtype, a mask or None, and a feasible region count."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    height, width = draw(st.integers(1, 14)), draw(st.integers(1, 14))
    values = rng.random((height, width, draw(st.sampled_from([1, 3, 5]))))
    dtype, scale = draw(
        st.sampled_from([("u1", 255), ("u2", 4095), ("f4", 1), ("f8", -300), ("u1", 0)])
    )
    mask = None
    if draw(st.booleans()):
        mask = rng.random((height, width)) < draw(st.sampled_from([0.3, 0.6, 0.9]))
        mask.flat[rng.integers(mask.size)] = True
    region_count = draw(st.integers(1, height * width if mask is None else int(mask.sum())))
    return (values * scale).astype(dtype), mask, region_count


# GeoTIFF tags for UTM zone 32N, with 10 m pixels and the top left corner at (500000, 4600000).
GEO_KEYS = [
    (33550, "d", 3, (10, 10, 0), True),
    (33922, "d", 6, (0, 0, 0, 500_000, 4_600_000, 0), True),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32632), True),
]


def write_slide(path, image, mpp=None, levels=1, **options):
    """Write a tiled TIFF in which each pyramid level subsamples the previous one by 2."""
    options |= {"tile": (64, 64), "compression": "zlib", "metadata": None}
    if mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, subifds=levels - 1, **options)
        for level in range(1, levels):
            tiff.write(image[:: 2**level, :: 2**level], subfiletype=1, **options)
    return path


def assert_graph_sets_equal(actual, expected):
    for name, value in vars(expected).items():
        np.testing.assert_equal(getattr(actual, name), value, name)


def write_video(path, frames, rate=10, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("h264", rate, options={"crf": "10", "g": "5"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def make_striped_image(height, width, period, seed=0):
    """Return a pink RGB image with vertical sinusoidal stripes of ``period`` pixels."""
    rng = np.random.default_rng(seed)
    wave = np.sin(2 * np.pi * (np.arange(width) / period + rng.random()))
    noise = rng.normal(0, 4, (height, width, 3))
    return (np.array([180, 110, 160]) + 50 * wave[:, None] + noise).astype(np.uint8)


UTM = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)}


def write_scene(path, image, **options):
    """Write a GeoTIFF with GDAL, by default in UTM zone 32N with pixels of 10 m."""
    bands = np.atleast_3d(image).transpose(2, 0, 1)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    options = {"driver": "GTiff", **({} if "gcps" in options else UTM), **options}
    with rasterio.open(path, "w", dtype=bands.dtype, **layout, **options) as scene:
        scene.write(bands)
    return path


PATCH_COLOURS = np.array([(190, 70, 60), (70, 150, 80), (70, 90, 180)])


def make_patch_image(seed, height=48, width=64):
    """Return an image of Voronoi patches in three noisy colours, and its class mask."""
    rng = np.random.default_rng(seed)
    sites = rng.uniform(0, (width, height), (height * width // 400, 2))
    mask = KDTree(sites).query(np.dstack(np.meshgrid(range(width), range(height))))[1] % 3
    image = PATCH_COLOURS[mask] + rng.normal(0, 12, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def make_patch_dataset(image_count, first_seed=0):
    pairs = [make_patch_image(first_seed + index) for index in range(image_count)]
    return [image for image, _ in pairs], [mask for _, mask in pairs]


def write_geojson(path, named_shapes, crs=None):
    features = [
        {"type": "Feature", "properties": {"class": name}, "geometry": shape.__geo_interface__}
        for name, shape in named_shapes
    ]
    members = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}))
    return path


def make_disc_image(seed, shape=(96, 96), radius=8, zoom=1):
    """Return a grey image of shaded discs, of which many touch, and the mask that numbers them."""
    rng, centres = np.random.default_rng(seed), np.empty((0, 2))
    for centre in rng.uniform(0, shape, (shape[0] * shape[1] // (5 * radius**2), 2)):
        if (np.hypot(*(centres - centre).T) > 1.7 * radius).all():
            centres = np.vstack([centres, centre])
    points = (np.indices(np.multiply(shape, zoom)).transpose(1, 2, 0) + 0.5) / zoom
    distances, indices = KDTree(centres).query(points)
    mask = np.where(distances < radius, indices + 1, 0)
    image = 30 + (mask > 0) * (190 - 120 * (distances / radius) ** 2) + rng.normal(0, 4, mask.shape)
    return image.clip(0, 255).astype(np.uint8), mask
