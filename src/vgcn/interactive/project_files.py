"""The files of a project directory: every stored key, and durable writes."""

import csv
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import shapely
from filelock import FileLock

from vgcn.interactive.strokes import Stroke, StrokeClass, clip_outline
from vgcn.storage.files import write_atomically

FORMAT_NAME = "vgcn-project"
FORMAT_VERSION = 1
MANIFEST_FILE = "project.json"
TABLE_FILE = "images.csv"  # It pairs images with annotation files for `vgcn train`.
ANNOTATION_DIRECTORY = "annotations"
LOCK_FILE = ".vgcn-project-lock"
LOCK_TIMEOUT_SECONDS = 10

type Options = dict[str, object]


class ProjectConflictError(OSError):
    """Another program has changed a file of the project since it was read."""


class ImageRecord(NamedTuple):
    path: str  # Relative to the project directory.
    annotation_name: str  # The name of its file in `ANNOTATION_DIRECTORY`.
    shape: tuple[int, int]


class Manifest(NamedTuple):
    images: list[ImageRecord]
    classes: list[StrokeClass]
    former_names: dict[str, str]  # The new name of a class that annotation files may still have.
    options: Options
    has_model: bool  # Whether the strokes correct a trained model.


class ProjectFiles:
    """Reads and replaces the files of one directory, and detects changes by other programs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._signatures: dict[Path, tuple[int, int, int] | None] = {}

    def make_relative_path(self, path: Path) -> str:
        if path.drive != self.directory.drive:
            return path.as_posix()
        relative = Path(os.path.relpath(path, self.directory)).as_posix()
        # With the prefix, a spreadsheet cannot read the path as a formula.
        return relative if relative.startswith("../") else f"./{relative}"

    def resolve_path(self, relative_path: str) -> Path:
        return Path(os.path.normpath(self.directory / relative_path))

    def read_manifest(self) -> Manifest | None:
        path = self.directory / MANIFEST_FILE
        if not path.exists():
            return None
        with _translate_parse_errors(path):
            document = json.loads(self._read_file(path))
            if document.get("format") != FORMAT_NAME:
                raise ValueError("it is not the manifest of a vgcn project")
            if (version := document["version"]) <= FORMAT_VERSION:
                return _parse_manifest(document)
        raise ValueError(
            f"{path} has format version {version}, and this release of vgcn reads up to version "
            f"{FORMAT_VERSION}. Upgrade vgcn."
        )

    def write_manifest(self, manifest: Manifest) -> None:
        document = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "images": [
                {"path": path, "annotations": name, "width": shape[1], "height": shape[0]}
                for path, name, shape in manifest.images
            ],
            "classes": [{"name": item.name, "color": item.colour} for item in manifest.classes],
            "former_names": manifest.former_names,
            "options": manifest.options,
            "has_model": manifest.has_model,
        }
        self._write_file(self.directory / MANIFEST_FILE, json.dumps(document, indent=1) + "\n")

    def write_table(self, images: list[ImageRecord]) -> None:
        text, path = io.StringIO(), self.directory / TABLE_FILE
        rows = [(image.path, f"{ANNOTATION_DIRECTORY}/{image.annotation_name}") for image in images]
        csv.writer(text, lineterminator="\n").writerows([("image", "annotations"), *rows])
        self._signatures[path] = _get_signature(path)
        self._write_file(path, text.getvalue())

    def get_annotation_path(self, image: ImageRecord) -> Path:
        return self.directory / ANNOTATION_DIRECTORY / image.annotation_name

    def read_strokes(self, image: ImageRecord) -> list[Stroke]:
        """Return the strokes of ``image``, each with its own `StrokeClass`."""
        path = self.get_annotation_path(image)
        with _translate_parse_errors(path):
            document = json.loads(self._read_file(path))
            features = document if isinstance(document, list) else document["features"]
            return [_parse_feature(feature, image.shape) for feature in features]

    def write_strokes(self, image: ImageRecord, strokes: Iterable[Stroke]) -> None:
        self._write_file(self.get_annotation_path(image), format_geojson(strokes))

    def _read_file(self, path: Path) -> bytes:
        self._signatures[path] = _get_signature(path)
        return path.read_bytes()

    def _write_file(self, path: Path, text: str) -> None:
        """Replace ``path``, and return once its content and its name are on the disk."""
        with FileLock(self.directory / LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS):
            if _get_signature(path) not in (None, self._signatures.get(path)):
                raise ProjectConflictError(
                    f"Another program has changed {path}, so this edit was not saved. Open the "
                    "project again to continue with that version."
                )
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(text.encode(errors="surrogateescape"))
            self._signatures[path] = _get_signature(path)
        if sys.platform != "win32":  # Windows cannot open a directory.
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def format_geojson(strokes: Iterable[Stroke]) -> str:
    """Return the visible parts of ``strokes`` as QuPath annotations, one feature per line."""
    lines = []
    for stroke in strokes:
        if (item := stroke.stroke_class) and not stroke.visible.is_empty:
            classification = json.dumps({"name": item.name, "color": item.colour})
            lines.append(
                f'{{"type": "Feature", "id": {json.dumps(stroke.id)}, "properties": '
                f'{{"objectType": "annotation", "classification": {classification}}}, '
                f'"geometry": {stroke.geometry_json}}}'
            )
    header = '{"type": "FeatureCollection", "coordinate_unit": "pixel", "features": [\n'
    return header + ",\n".join(lines) + "\n]}\n"


def _get_signature(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _parse_class(record: dict) -> StrokeClass:
    red, green, blue = bytes(list(record["color"]))
    return StrokeClass(str(record["name"]), (red, green, blue))


def _parse_manifest(document: dict) -> Manifest:
    images = [
        ImageRecord(str(item["path"]), item["annotations"], (item["height"], item["width"]))
        for item in document["images"]
    ]
    for _, name, _ in images:
        if Path(name).name != name or not name.endswith(".geojson"):
            raise ValueError(f"{name!r} is not the name of a GeoJSON file")
    return Manifest(
        images,
        list(map(_parse_class, document["classes"])),
        dict(document["former_names"]),
        dict(document["options"]),
        bool(document["has_model"]),
    )


def _parse_feature(feature: dict, image_shape: tuple[int, int]) -> Stroke:
    geometry = shapely.geometry.shape(feature["geometry"])
    if shapely.get_dimensions(geometry) != 2:
        raise ValueError(f"it has a {geometry.geom_type}, and a project holds only polygons")
    outline = (
        geometry if geometry.is_valid else clip_outline(shapely.make_valid(geometry), image_shape)
    )
    stroke_class = _parse_class(feature["properties"]["classification"])
    return Stroke(str(feature.get("id") or uuid4()), stroke_class, outline, outline)


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        shapely.errors.ShapelyError,
    ) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"Cannot read the project file {path} ({cause}). Nothing was changed. Restore the "
            "file, or choose another project directory."
        ) from error
