"""`InteractiveSegmenter`, the public interface. Importing it does not import PyTorch."""

import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Self
from uuid import uuid4

from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from vgcn.datasets.samples import normalize_unicode
from vgcn.interactive.importing import ImportedShape, import_model, read_annotations
from vgcn.interactive.options import EditorOptions
from vgcn.interactive.project import Project, ProjectImage
from vgcn.interactive.project_files import format_geojson
from vgcn.interactive.results import ClassAreas, EditorStatus, Location, MapRaster
from vgcn.interactive.strokes import (
    Colour,
    Stroke,
    StrokeClass,
    clip_outline,
    make_brush_outline,
    make_polygon_outline,
)
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import ImageInfo, ImageSource
from vgcn.settings.checks import check_integer
from vgcn.storage.files import PathLike
from vgcn.storage.outputs import check_outputs
from vgcn.tiling import Box

if TYPE_CHECKING:
    import numpy as np

    from vgcn.interactive.engine import Drawing, Engine
    from vgcn.segmenter import VGCNSegmenter

MAX_CLASS_COUNT = 250
MAX_NAME_LENGTH = 100  # Of a class name or a stroke ID, in characters.
MAX_RASTER_PIXELS = 2**28

type Window = tuple[int, int, int, int]  # Left, top, right and bottom, in full-resolution pixels.


class InteractiveSegmenter:
    """Learns a map from strokes while they are drawn, on images of any size.

    Regions and their descriptors are computed once per tile, in the background, so a stroke only
    refits a kernel classifier. All coordinates are (x, y) in full-resolution pixels, and the centre
    of the top left pixel is (0.5, 0.5). All methods are thread-safe.

    An edit is in ``project_directory`` when its method returns. If the method raises `OSError`,
    for example because the disk is full, the strokes are unchanged in memory and on disk.

    Args:
        images: One image or several, as paths or arrays. An existing project's other images follow
            them, so this may be empty.
        project_directory: The project to open or create. None saves nothing.
        annotations: Existing annotations, in any form that `VGCNSegmenter.fit` takes. They become
            the strokes of each image that has none.
        model: The directory of a trained segmenter, whose map the strokes correct. The project
            keeps a copy.
        **options: ``backbone``, ``channel_axis``, ``n_jobs``, ``class_field``,
            ``ignore``, and the options of `VGCNSegmenter` that read images and build graphs, such
            as ``bands``, ``mpp`` and ``region_size``. The project stores the latter.

    Raises:
        ValueError: An image, an annotation, an option or a project file is invalid.

    Examples:
        >>> import numpy as np, vgcn
        >>> image = np.repeat([[0, 200]], 32, axis=0).repeat(16, axis=1).astype("uint8")
        >>> editor = vgcn.InteractiveSegmenter([image])
        >>> stroke_id = editor.add_stroke([(8, 4), (8, 28)], "water")
        >>> stroke_id = editor.add_stroke([(24, 4), (24, 28)], "land")
        >>> editor.predict_window((14, 0, 18, 1)).tolist(), editor.class_names
        ([[0, 0, 1, 1]], ['water', 'land'])
    """

    def __init__(
        self,
        images: ImageLike | Iterable[ImageLike],
        project_directory: PathLike | None = None,
        *,
        annotations: object = None,
        model: PathLike | None = None,
        **options: object,
    ) -> None:
        self._lock, self._engine_lock = threading.RLock(), threading.Lock()
        self._engine: Engine | None = None
        image_list = EditorOptions.from_keywords(options, {}).list_images(images)
        self._project = project = Project(image_list, project_directory)
        self._options = EditorOptions.from_keywords(options, project.options)
        if self._options.graph_options and (model or project.model_path):
            raise ValueError(
                f"The model decides how images are read and divided into regions, so leave out "
                f"{', '.join(self._options.graph_options)}, or start a project without a model."
            )
        if model is not None:
            import_model(project, model)
        classes, shapes = (
            ({}, {})
            if annotations is None
            else read_annotations(project, annotations, self._options)
        )
        project.save(self._options.graph_options)
        for name, colour in classes.items():
            self.add_class(name, colour)
        for image_index, image_shapes in shapes.items():
            self._import_shapes(image_index, image_shapes)

    @property
    def image_infos(self) -> list[ImageInfo]:
        """The name, full-resolution shape, pixel size and georeference of each image."""
        return [image.info for image in self._project.images]

    def _open_display_source(self, image_index: int) -> ImageSource:
        """Open an image at full resolution with all its bands, for display. Not thread-safe."""
        return open_source(self._get_image(image_index).original, -1)

    @property
    def class_names(self) -> list[str]:
        """The classes in the order in which they were added. Maps hold indices into this list."""
        return [item.name for item in self._project.classes]

    @property
    def class_colours(self) -> list[Colour]:
        """The 8-bit RGB colour of each of `class_names`."""
        return [item.colour for item in self._project.classes]

    def add_class(self, name: str, colour: str | Sequence[int] | None = None) -> int:
        """Add a class unless it exists, and return its index.

        Args:
            name: Printable text of up to 100 characters.
            colour: ``"#rrggbb"`` or three 8-bit values. The default is the first unused colour.
        """
        with self._lock:
            if not self._project.find_class(name := _check_class_name(name)):
                self._project.set_classes([*self._project.classes, self._make_class(name, colour)])
            return self.class_names.index(name)

    def rename_class(self, name: str, new_name: str) -> None:
        """Rename a class in all images. ``new_name`` must not be that of another class."""
        with self._lock:
            item, new_name = self._get_class(name), _check_class_name(new_name)
            if self._project.find_class(new_name) not in (None, item):
                raise ValueError(f"There is already a class {new_name!r}. Choose another name.")
            self._project.change_class(item, new_name, item.colour)

    def set_class_colour(self, name: str, colour: str | Sequence[int]) -> None:
        """Set the colour of a class to ``"#rrggbb"`` or three 8-bit values."""
        with self._lock:
            item = self._get_class(name)
            self._project.change_class(item, item.name, _check_colour(colour))

    def remove_class(self, name: str) -> None:
        """Remove a class that has no strokes. Later classes move up one index."""
        prior = self._get_engine().source.prior if self._project.model_path else None
        with self._lock:
            item = self._get_class(name)
            if prior and self._project.classes.index(item) < len(prior.classes):
                raise ValueError(f"The class {name!r} is one of the model that is being corrected.")
            self._project.remove_class(item)

    def add_stroke(
        self,
        points: ArrayLike,
        class_name: str,
        width: float = 3,
        image_index: int = 0,
        *,
        stroke_id: str | None = None,
    ) -> str:
        """Draw a line with a round brush, on top of earlier strokes.

        Args:
            points: One or more (x, y) pairs.
            class_name: The class, which is added if it is new.
            width: The diameter of the brush in pixels.
            image_index: The image to draw on.
            stroke_id: The ID to assign, by default a random UUID. If a stroke has this ID, nothing
                is added, so that a request can be retried.

        Returns:
            The stroke's ID.

        Raises:
            ValueError: An argument is invalid, or the stroke lies outside the image.
        """
        outline = make_brush_outline(points, width)
        return self._add_outline(outline, _check_class_name(class_name), image_index, stroke_id)

    def add_polygon(
        self,
        points: ArrayLike,
        class_name: str,
        image_index: int = 0,
        *,
        stroke_id: str | None = None,
    ) -> str:
        """Draw a filled polygon with the vertices ``points``. See `add_stroke`."""
        outline = make_polygon_outline(points)
        return self._add_outline(outline, _check_class_name(class_name), image_index, stroke_id)

    def add_eraser_stroke(
        self,
        points: ArrayLike,
        width: float = 3,
        image_index: int = 0,
        *,
        stroke_id: str | None = None,
    ) -> str:
        """Remove the parts of earlier strokes that lie under a round brush. See `add_stroke`."""
        return self._add_outline(make_brush_outline(points, width), None, image_index, stroke_id)

    def remove_stroke(self, stroke_id: str) -> None:
        """Remove a stroke. What it has covered since the project was opened reappears."""
        with self._lock:
            if not (match := self._project.find_stroke(stroke_id)):
                raise ValueError(f"There is no stroke with stroke_id={stroke_id!r}.")
            self._project.edit_strokes(match[0], removed=[match[1]])

    @property
    def can_undo(self) -> bool:
        return bool(self._project.undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._project.redo_stack)

    def undo(self) -> int | None:
        """Revert the last edit of strokes. Return the index of its image, or None without one."""
        with self._lock:
            return self._project.restore_edit(self._project.undo_stack, self._project.redo_stack)

    def redo(self) -> int | None:
        """Repeat the last undone edit. Return the index of its image, or None without one."""
        with self._lock:
            return self._project.restore_edit(self._project.redo_stack, self._project.undo_stack)

    def export_geojson(self, image_index: int = 0) -> str:
        """Return an image's strokes as the GeoJSON text that the project stores.

        Each feature has the stroke's ``id``, its visible part as a polygon or multipolygon, and
        QuPath's ``properties.classification`` with ``name`` and ``color``.
        """
        with self._lock:
            return format_geojson(self._get_image(image_index).strokes)

    def predict_window(self, window: Window | None = None, image_index: int = 0) -> np.ndarray:
        """Return the map of a window at full resolution, computing any tiles that it needs.

        Args:
            window: (left, top, right, bottom) in pixels. None is the whole image.
            image_index: The image to map.

        Returns:
            HxW int16 indices into `class_names`. Drawn pixels have their stroke's class. Invalid
            pixels are -1, and so are all pixels before the first stroke.
        """
        return self.render_window(window, image_index, wait=True).classes

    def render_window(
        self,
        window: Window | None = None,
        image_index: int = 0,
        step: int = 1,
        *,
        wait: bool = False,
    ) -> MapRaster:
        """Return the classes and the uncertainty of a window at any zoom.

        Missing tiles move to the front of the background queue, nearest the window's centre first.

        Args:
            window: (left, top, right, bottom) in pixels, within the image. None is the whole image.
            image_index: The image to map.
            step: The side of an output pixel in full-resolution pixels. The raster has
                ``ceil(height / step)`` rows and ``ceil(width / step)`` columns.
            wait: Whether to compute missing tiles now, instead of marking them as pending.
        """
        box, step = self._check_window(window, image_index), check_integer("step", step)
        if box.area > MAX_RASTER_PIXELS * step**2:
            raise ValueError(
                f"The raster would have over {MAX_RASTER_PIXELS:,} pixels. Choose a smaller window "
                "or a larger step, or use export_map."
            )
        engine = self._get_engine()
        return engine.render_window(engine.take_snapshot(wait), image_index, box, step, wait, True)

    def get_status(self) -> EditorStatus:
        """Return the version counters and the progress, and adopt finished background work.

        It fits and computes nothing, so it can be polled.
        """
        return self._get_engine().get_status()

    def wait_until_idle(self, timeout: float | None = None) -> bool:
        """Wait for the background work, and adopt it. Return False after ``timeout`` seconds."""
        engine = self._get_engine()
        engine.take_snapshot(wait=False)
        is_idle = engine.store.wait_until_idle(timeout)
        engine.take_snapshot(wait=False)
        return is_idle

    def compute_score(self, *, wait: bool = False) -> float | None:
        """Return the cross-validated mean IoU of the strokes, from 0 to 1.

        Each stroke is predicted by a model that was fitted without it. Corrections lie where the
        model errs, so the map is usually better than this. None if nothing can be held out.
        ``wait`` is as in `render_window`.
        """
        engine = self._get_engine()
        snapshot = engine.take_snapshot(wait)
        return engine.get_model(snapshot, snapshot.has_backbone).held_out_score

    def compute_class_areas(self, image_index: int = 0, *, wait: bool = False) -> ClassAreas:
        """Return the area of each class in an image. ``wait`` is as in `render_window`."""
        from vgcn.interactive.analysis import compute_class_areas

        self._get_image(image_index)
        return compute_class_areas(self._get_engine(), image_index, wait)

    def suggest_location(self, *, wait: bool = False) -> Location | None:
        """Return the point most worth labelling next, in any image.

        It is None if fewer than two classes are drawn, or no tile has been computed. ``wait`` is as
        in `render_window`.
        """
        from vgcn.interactive.analysis import suggest_location

        return suggest_location(self._get_engine(), wait)

    def export_map(
        self,
        path: PathLike,
        image_index: int = 0,
        *,
        overwrite: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Write the whole map of an image, including the classes of drawn pixels.

        Args:
            path: The output file, with a suffix that `ClassMap.save` supports.
            image_index: The image to map.
            overwrite: Whether to replace an existing file.
            progress: Called with the completed and the total number of tiles. An exception that
                it raises cancels the export, and leaves no file.
        """
        from vgcn.interactive.map_export import export_map

        self._get_image(image_index)
        check_outputs([Path(path)], self._project.list_paths(), overwrite=overwrite)
        export_map(self._get_engine(), path, image_index, progress)

    def export_segmenter(
        self, *, progress: Callable[[int, int], None] | None = None
    ) -> VGCNSegmenter:
        """Return the current model, which gives the same map except on and around strokes.

        Args:
            progress: As in `export_map`, for the tiles with strokes that are not yet computed.

        Raises:
            ValueError: Fewer than two classes are drawn.
        """
        from vgcn.interactive.model_export import export_segmenter

        return export_segmenter(self._get_engine(), progress)

    def close(self) -> None:
        """Stop the background work and free the caches. Strokes are already saved."""
        with self._engine_lock:
            if self._engine:
                self._engine = None
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _import_shapes(self, image_index: int, shapes: list[ImportedShape]) -> None:
        strokes, image_shape = [], self._project.images[image_index].record.shape
        for geometry, name in shapes:
            item = None if name is None else self._get_class(name)
            outline = clip_outline(geometry, image_shape)
            strokes.append(Stroke(str(uuid4()), item, outline, outline))
        self._project.edit_strokes(image_index, added=strokes)
        self._project.undo_stack.clear()

    def _get_engine(self) -> Engine:
        with self._engine_lock:
            if not self._engine:
                from vgcn.interactive.engine import Engine
                from vgcn.interactive.tile_source import TileSource

                project, lock = self._project, self._lock

                def get_drawing() -> Drawing:
                    with lock:
                        return [image.layer for image in project.images], list(project.classes)

                images = [image.original for image in project.images]
                source = TileSource(images, self._options, project.model_path)
                self._engine = Engine(source, self.image_infos, get_drawing)
                self._finalizer = weakref.finalize(self, self._engine.store.close)
            return self._engine

    def _get_image(self, image_index: int) -> ProjectImage:
        images = self._project.images
        if not isinstance(image_index, Integral) or not 0 <= image_index < len(images):
            raise ValueError(
                f"image_index must be an integer from 0 to {len(images) - 1}, not {image_index!r}."
            )
        return images[image_index]

    def _check_window(self, window: Window | None, image_index: int) -> Box:
        return Box.from_window(window, self._get_image(image_index).record.shape)

    def _get_class(self, name: str) -> StrokeClass:
        if not (item := self._project.find_class(_check_class_name(name))):
            raise ValueError(f"There is no class {name!r}. The classes are {self.class_names}.")
        return item

    def _make_class(self, name: str, colour: str | Sequence[int] | None) -> StrokeClass:
        from vgcn.viz.classes import get_class_colours

        if (count := len(used := self.class_colours)) >= MAX_CLASS_COUNT:
            raise ValueError(f"A project can have at most {MAX_CLASS_COUNT} classes.")
        if colour is None:
            palette = get_class_colours(count + 1).tolist()
            colour = next(item for item in palette if tuple(item) not in used)
        return StrokeClass(name, _check_colour(colour))

    def _add_outline(
        self, outline: BaseGeometry, class_name: str | None, image_index: int, stroke_id: str | None
    ) -> str:
        height, width = shape = self._get_image(image_index).record.shape
        if (outline := clip_outline(outline, shape)).is_empty:
            raise ValueError(f"The stroke covers none of the image's {width}x{height} pixels.")
        with self._lock:
            if stroke_id and self._project.find_stroke(_check_text("stroke_id", stroke_id)):
                return stroke_id
            item = None
            if class_name is not None:
                index = self.add_class(class_name)
                item = self._project.classes[index]
            stroke = Stroke(stroke_id or str(uuid4()), item, outline, outline)
            self._project.edit_strokes(image_index, added=[stroke])
        return stroke.id


def _check_text(name: str, text: object) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_NAME_LENGTH or not text.isprintable():
        raise ValueError(
            f"{name} must be 1 to {MAX_NAME_LENGTH} printable characters, not {text!r:.120}."
        )
    return text


def _check_class_name(name: object) -> str:
    text = normalize_unicode(str(name)).strip() if isinstance(name, str | Integral) else name
    return _check_text("A class name", text)


def _check_colour(colour: object) -> Colour:
    if isinstance(colour, str) and re.fullmatch("#[0-9a-fA-F]{6}", colour):
        colour = list(bytes.fromhex(colour[1:]))
    match colour:
        case [int(red), int(green), int(blue)] if {red, green, blue} <= set(range(256)):
            return red, green, blue
    raise ValueError(f"colour must be '#rrggbb' or three integers from 0 to 255, not {colour!r}.")
