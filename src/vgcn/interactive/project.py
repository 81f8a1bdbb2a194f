"""The images, classes and strokes of an annotation project, with undo and redo.

An edit is written to the project directory first, and applied in memory only if that succeeds.
"""

import os
import shutil
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from vgcn.interactive.project_files import (
    MANIFEST_FILE,
    TABLE_FILE,
    ImageRecord,
    Manifest,
    Options,
    ProjectFiles,
)
from vgcn.interactive.strokes import (
    Colour,
    Stroke,
    StrokeClass,
    StrokeLayer,
    apply_edit,
)
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import ImageInfo
from vgcn.storage.files import PathLike, is_path, write_atomically

MAX_UNDO_STEPS = 1000
MAX_STEM_LENGTH = 60  # Of an annotation file's name, in characters.
MODEL_COPY_FILE = "base-model.safetensors"
ARRAY_DIRECTORY = "images"  # For images that were not given as paths.

type Edit = tuple[int, tuple[Stroke, ...]]  # An image's index, and the strokes to restore.


@dataclass(eq=False)
class ProjectImage:
    original: ImageLike  # A path, or an HxWxC array.
    record: ImageRecord
    strokes: tuple[Stroke, ...] = ()

    @cached_property
    def info(self) -> ImageInfo:
        return open_source(self.original, -1).info

    @cached_property
    def layer(self) -> StrokeLayer:
        return StrokeLayer(self.strokes)

    def set_strokes(self, strokes: tuple[Stroke, ...]) -> None:
        self.strokes, self.layer = strokes, StrokeLayer(strokes)


class Project:
    """Opens or creates a project. Without ``directory`` it exists only in memory.

    Args:
        images: Paths or HxWxC arrays. They come first, followed by the project's other images.
    """

    def __init__(self, images: Sequence[ImageLike], directory: PathLike | None) -> None:
        self._files = None if directory is None else ProjectFiles(_make_absolute(directory))
        manifest = self._files.read_manifest() if self._files else None
        if self._files and not manifest and (self._files.directory / TABLE_FILE).exists():
            raise ValueError(
                f"{directory} has a {TABLE_FILE} but no {MANIFEST_FILE}, so it is not a vgcn "
                "project. Choose another project directory."
            )
        self._saved = manifest = manifest or Manifest([], [], {}, {}, False)
        self.classes, self.options = list(manifest.classes), manifest.options
        self._former_names = manifest.former_names
        self.model_path: Path | None = None
        if self._files and manifest.has_model:
            self.model_path = self._files.directory / MODEL_COPY_FILE
        self.undo_stack: deque[Edit] = deque(maxlen=MAX_UNDO_STEPS)
        self.redo_stack: list[Edit] = []
        self._unsaved_arrays: dict[Path, np.ndarray] = {}
        self._new_images: list[ProjectImage] = []
        self.images: list[ProjectImage] = []
        self._attach_images(images)
        if not self.images:
            raise ValueError("There are no images. Pass at least one, or an existing project.")

    def _attach_images(self, images: Sequence[ImageLike]) -> None:
        files = self._files
        stored = {files.resolve_path(r.path): r for r in self._saved.images} if files else {}
        names = {record.annotation_name.casefold() for record in stored.values()}
        paths = [self._locate_image(image) for image in images]
        for index, (image, path) in enumerate(zip(images, paths, strict=True)):
            if path and path in paths[:index]:
                raise ValueError(f"Image {index} is given twice: {path}. Pass each image once.")
            info = open_source(image, -1).info
            record = ImageRecord("", "", info.full_shape)
            is_new = True
            if files and path:
                previous = stored.pop(path, None) or _pop_moved_image(stored, path, info)
                if previous:
                    _check_shape(path, info, previous)
                name = previous.annotation_name if previous else _choose_name(path, names)
                record = ImageRecord(files.make_relative_path(path), name, info.full_shape)
                is_new = not previous
            self._append_image(path if path and is_path(image) else image, record, info, is_new)
        for path, record in stored.items():
            if not path.is_file():
                raise ValueError(
                    f"The project's image {path} is missing. Move it back, or pass its new path "
                    "as one of the images."
                )
            _check_shape(path, info := open_source(path).info, record)
            self._append_image(path, record, info, is_new=False)

    def _locate_image(self, image: ImageLike) -> Path | None:
        """Return the path of ``image``. An array gets one in the project, from its content."""
        if is_path(image):
            return _make_absolute(image)
        if not self._files:
            return None
        pixels = np.ascontiguousarray(open_source(image, -1).read().pixels)
        digest = xxh3_64_hexdigest(pixels.data, seed=pixels.shape[0])
        path = self._files.directory / ARRAY_DIRECTORY / f"image-{digest}.tif"
        if not path.exists():
            self._unsaved_arrays[path] = pixels
        return path

    def _append_image(
        self, original: ImageLike, record: ImageRecord, info: ImageInfo, is_new: bool
    ) -> None:
        self.images.append(image := ProjectImage(original, record))
        image.info = info
        if not self._files:
            return
        if is_new and not self._files.get_annotation_path(record).exists():
            self._new_images.append(image)
            return
        image.strokes = tuple(map(self._adopt_class, self._files.read_strokes(record)))

    def _adopt_class(self, stroke: Stroke) -> Stroke:
        """Return a stroke from a file with the project's class of that name, which may be new."""
        assert stroke.stroke_class
        name = stroke.stroke_class.name
        if not (known := self.find_class(self._former_names.get(name, name))):
            self.classes.append(known := stroke.stroke_class)
        return replace(stroke, stroke_class=known)

    def list_paths(self) -> list[Path]:
        """Return the images and the annotation files, which no output may replace."""
        paths = [Path(image.original) for image in self.images if is_path(image.original)]
        if files := self._files:
            paths += [files.get_annotation_path(image.record) for image in self.images]
            paths += [files.resolve_path(image.record.path) for image in self.images]
        return paths

    def save(self, options: Options) -> None:
        """Create the files that the directory lacks, and store ``options``."""
        self.options = options
        if not (files := self._files):
            return
        files.directory.mkdir(parents=True, exist_ok=True)
        if self.model_path and self.model_path != (copy_path := files.directory / MODEL_COPY_FILE):
            with write_atomically(copy_path) as temporary_path:
                shutil.copyfile(self.model_path, temporary_path)
            self.model_path = copy_path
        while self._unsaved_arrays:
            _write_array(*self._unsaved_arrays.popitem())
        while self._new_images:
            files.write_strokes(self._new_images.pop().record, [])
        if self._make_manifest(self.classes) != self._saved:
            self._write_manifest(self.classes)
        files.write_table([image.record for image in self.images])
        self._finish_rename()

    def _make_manifest(self, classes: list[StrokeClass]) -> Manifest:
        records = [image.record for image in self.images]
        return Manifest(records, classes, self._former_names, self.options, bool(self.model_path))

    def _write_manifest(
        self, classes: list[StrokeClass], former_names: dict[str, str] | None = None
    ) -> None:
        if self._files:
            manifest = self._make_manifest(classes)
            if former_names is not None:
                manifest = manifest._replace(former_names=former_names)
            self._files.write_manifest(manifest)

    def find_class(self, name: str) -> StrokeClass | None:
        return next((item for item in self.classes if item.name == name), None)

    def set_classes(self, classes: list[StrokeClass]) -> None:
        self._finish_rename()
        self._write_manifest(classes)
        self.classes = classes

    def remove_class(self, target: StrokeClass) -> None:
        """Remove a class without visible strokes, also from the edits that can be restored."""
        if any(s.stroke_class is target for image in self.images for s in image.layer.strokes):
            raise ValueError(f"The class {target.name!r} has strokes. Erase them first.")
        self.set_classes([item for item in self.classes if item is not target])

        def convert_to_erasers(strokes: tuple[Stroke, ...]) -> tuple[Stroke, ...]:
            return tuple(
                replace(s, stroke_class=None) if s.stroke_class is target else s for s in strokes
            )

        for image in self.images:
            image.set_strokes(convert_to_erasers(image.strokes))
        for stack in (self.undo_stack, self.redo_stack):
            for position, (index, strokes) in enumerate(list(stack)):
                stack[position] = index, convert_to_erasers(strokes)

    def change_class(self, target: StrokeClass, name: str, colour: Colour) -> None:
        """Rename and recolour ``target``. The manifest commits the change to all files at once."""
        self._finish_rename()
        classes = [StrokeClass(name, colour) if item is target else item for item in self.classes]
        self._write_manifest(classes, former_names={target.name: name})
        self._former_names = {target.name: name}
        target.name, target.colour = name, colour
        self._finish_rename()

    def _finish_rename(self) -> None:
        """Rewrite the annotation files in which a class may still have its former name."""
        if self._files and self._former_names:
            renamed = set(map(self.find_class, self._former_names.values()))
            for image in self.images:
                if any(stroke.stroke_class in renamed for stroke in image.strokes):
                    self._files.write_strokes(image.record, image.strokes)
            self._write_manifest(self.classes, former_names={})
        self._former_names = {}

    def find_stroke(self, stroke_id: str) -> tuple[int, Stroke] | None:
        """Return the stroke with ``stroke_id``, and the index of its image."""
        for index, image in enumerate(self.images):
            for stroke in image.strokes:
                if stroke.id == stroke_id:
                    return index, stroke
        return None

    def edit_strokes(
        self, image_index: int, added: Sequence[Stroke] = (), removed: Sequence[Stroke] = ()
    ) -> None:
        strokes = apply_edit(self.images[image_index].strokes, added, removed)
        self.undo_stack.append(self._swap_strokes(image_index, strokes))
        self.redo_stack.clear()

    def restore_edit(
        self, source: deque[Edit] | list[Edit], target: deque[Edit] | list[Edit]
    ) -> int | None:
        """Apply the last edit of ``source``, push its inverse, and return the image's index."""
        if not source:
            return None
        target.append(self._swap_strokes(*source[-1]))
        return source.pop()[0]

    def _swap_strokes(self, image_index: int, strokes: tuple[Stroke, ...]) -> Edit:
        image = self.images[image_index]
        if self._files:
            self._files.write_strokes(image.record, strokes)
        inverse = image_index, image.strokes
        image.set_strokes(strokes)
        return inverse


def _make_absolute(path: PathLike) -> Path:
    """Resolve the links among directories, after which ``..`` is valid, but keep a file's name."""
    absolute = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    return absolute.resolve() if absolute.is_dir() else absolute.parent.resolve() / absolute.name


def _pop_moved_image(
    stored: dict[Path, ImageRecord], path: Path, info: ImageInfo
) -> ImageRecord | None:
    """Remove and return the record of a missing image with the name and size of ``path``."""
    candidates = [
        old_path
        for old_path, record in stored.items()
        if old_path.name == path.name and record.shape == info.full_shape and not old_path.exists()
    ]
    if len(candidates) > 1:
        candidates = [item for item in candidates if item.parent.name == path.parent.name]
    return stored.pop(candidates[0]) if len(candidates) == 1 else None


def _check_shape(path: Path, info: ImageInfo, record: ImageRecord) -> None:
    if info.full_shape != record.shape:
        raise ValueError(
            f"{path} has {info.full_shape[1]}x{info.full_shape[0]} pixels, but the project's "
            f"strokes were drawn on {record.shape[1]}x{record.shape[0]}. Restore the image, or "
            "choose another project directory."
        )


def _choose_name(path: Path, used_names: set[str]) -> str:
    """Return an annotation file name that is not in ``used_names``, and add it to them."""
    stem = path.stem[:MAX_STEM_LENGTH]
    names = chain([f"{stem}.geojson"], (f"{stem}-{number}.geojson" for number in count(2)))
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name


def _write_array(path: Path, pixels: np.ndarray) -> None:
    import tifffile

    channel_count = pixels.shape[2]
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            pixels[..., 0] if channel_count == 1 else pixels,
            photometric="rgb" if channel_count == 3 else "minisblack",
            planarconfig="contig" if channel_count > 1 else None,
            compression="zlib",
        )
