"""Malformed, oversized and unusual files give one error or a usable dataset."""

import random
import re
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest
import rasterio
from shapely import box

from tests.annotations.files import rasterize_labels, write_json, write_photo, write_text
from tests.annotations.samples import CAT_RING, DOG_RING, SAMPLES, make_feature
from tests.annotations.test_coordinates import write_layer
from vgcn.annotations.load import load_annotated_dataset
from vgcn.io.vectors import read_shapes

MUTATION_COUNT = 40  # Per format.
TOKEN_PATTERN = re.compile(rb'-?\d+\.?\d*|"[^"]*"|\[[^\[\]]*\]')
TANGLED_VERTICES = str(np.random.default_rng(0).uniform(0, 20, (500, 2)).tolist())[1:-1].encode()
REPLACEMENTS = b'NaN -1 0 1e11 1e400 99999999999999999999 null true [] {} [[]] "" "nan" "x"'.split()


def mutate_content(content, rng):
    """Replace a token, overwrite a byte, or delete or repeat a span of ``content``."""
    start, stop = sorted(rng.choices(range(len(content)), k=2))
    match rng.randrange(8):
        case 0:
            return content[:start] + content[stop:]
        case 1:
            return content[:stop] + content[start:]
        case kind if kind > 2 and not content.startswith(b"PK"):
            token = rng.choice(list(TOKEN_PATTERN.finditer(content)) or [re.match(b"", content)])
            value = rng.choice(REPLACEMENTS)
            value = (
                b'"%s"' % value.strip(b'"')
                if content.startswith(b"<") and token[0][:1] == b'"'
                else value
            )
            return content[: token.start()] + value + content[token.end() :]
    return content[:start] + rng.randbytes(1) + content[start + 1 :]


@pytest.fixture
def image(tmp_path):
    return write_photo(tmp_path / "a.png")


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_file_raises_only_value_error(tmp_path, image, name):
    (file_name, content), rng, success_count = SAMPLES[name], random.Random(0), 0
    for _ in range(MUTATION_COUNT):
        (tmp_path / file_name).write_bytes(mutate_content(content, rng))
        with suppress(ValueError):
            assert rasterize_labels(load_annotated_dataset(image, tmp_path / file_name)).max() < 9
            success_count += 1
    assert success_count < MUTATION_COUNT


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("GeoJSON", b"[10, 4]", b"[NaN, 4]", "coordinate nan"),
        ("QuPath", b"[10, 4]", b"[NaN, 4]", "coordinate nan"),
        ("LabelMe", b"[10, 4]", b"[1e15, 4]", r"coordinate 1\d+"),
        ("LabelMe", b"[10, 4]", b"[" * 200_000 + b"]" * 200_000, "nested too deeply"),
        ("LabelMe", b"[10, 4]", TANGLED_VERTICES, "crosses itself over 2,000 times"),
        ("LabelMe", b"24", b"100000000000", "the limit is 4,194,304"),
        ("LabelMe", b"cat", "叶子".encode("gbk"), "Save it as UTF-8"),
        ("COCO", b"[24, 32]", b"[32, 24]", r"size \(32, 24\)"),
        ("COCO", b"[390,", b"[1000000000000,", "do not fit the size"),
        ("ASAP", b'X="10"', b'X="inf"', "coordinate inf"),
        ("YOLO", b"0.6875", b"22", "line 2 is not a class and pairs of fractions"),
        ("run-length table", b"53 8", b"53 80", "line 2 has runs that overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_cause(tmp_path, image, name, old, new, message):
    file_name, content = SAMPLES[name]
    (tmp_path / file_name).write_bytes(content.replace(old, new))
    with pytest.raises(ValueError, match=rf"{file_name}.*{message}"):
        load_annotated_dataset(image, tmp_path / file_name)


def test_xml_entity_cannot_read_another_file(tmp_path, image):
    other = write_text(tmp_path / "other.txt", "private")
    doctype = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "{other.as_uri()}">]>'
    text = doctype + SAMPLES["Pascal VOC"][1].decode().replace("cat", "&x;")
    with pytest.raises(ValueError, match="undefined entity"):
        load_annotated_dataset(image, write_text(tmp_path / "a.xml", text))


@pytest.mark.parametrize("keywords", ["CREATE VIRTUAL TABLE", "create/**/virtual table"])
def test_geopackage_virtual_table_is_rejected(tmp_path, keywords):
    file = write_layer(tmp_path / "a.gpkg", [box(0, 0, 1, 1)])
    assert len(read_shapes(file).geometries) == 1  # Its spatial index is a virtual table too.
    other = write_layer(tmp_path / "other.geojson", [box(0, 0, 1, 1)])
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("PRAGMA writable_schema = ON")
        statement = f"{keywords} linked USING VirtualOGR('{other}')"
        database.execute(
            "INSERT INTO sqlite_master VALUES ('table', 'linked', 'linked', 0, ?)", [statement]
        )
    with pytest.raises(ValueError, match="linked is a virtual table"):
        read_shapes(file)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_mask_far_larger_than_its_image_is_rejected(tmp_path, image):
    options = {"tiled": True, "blockxsize": 2048, "blockysize": 2048, "sparse_ok": True}
    size = 200_000, 150_000
    rasterio.open(tmp_path / "m.tif", "w", "GTiff", *size, 1, dtype=np.uint8, **options).close()
    with pytest.raises(ValueError, match=r"200000x150000 pixels, but .*a\.png has only 32x24"):
        load_annotated_dataset(image, tmp_path / "m.tif")


def test_legend_holds_only_what_a_map_can_store(tmp_path, image):
    features = [
        make_feature(CAT_RING, {"classification": {"name": "a\x01b\ud800", "color": [300, -1, 0]}}),
        make_feature(DOG_RING, {"classification": {"name": "c", "color": [1, 2, 3]}}),
    ]
    legend = load_annotated_dataset(image, write_json(tmp_path / "a.geojson", features)).legend
    assert legend.classes == ("a b", "c")
    assert np.array(legend.colours, np.uint8)[1].tolist() == [1, 2, 3]
    features = [make_feature(CAT_RING, {"class": 10**20}), make_feature(DOG_RING, {"class": 1})]
    legend = load_annotated_dataset(image, write_json(tmp_path / "b.geojson", features)).legend
    assert legend[:2] == (("1", str(10**20)), None)
