"""The Flask application of `vgcn annotate`: the page, and the HTTP API behind it."""

import errno
import math
import mimetypes
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Annotated

import msgspec
from flask import Blueprint, Flask, Response, abort, request, send_file
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException
from xxhash import xxh3_64_hexdigest

from vgcn.interactive.display import DisplayPyramid, TilePendingError
from vgcn.interactive.edits import Edit, EditLog
from vgcn.interactive.export_job import ExportFormat, ExportJob
from vgcn.interactive.overlays import OverlayStyle, render_overlay
from vgcn.interactive.results import PENDING
from vgcn.interactive.security import AccessGuard
from vgcn.interactive.segmenter import InteractiveSegmenter, Window
from vgcn.settings.units import format_area
from vgcn.tiling import Box

# The colours of new classes, chosen to stand out on photos, stained tissue and terrain.
CLASS_COLOURS = (
    "#3d9bff",
    "#ff5c4d",
    "#ffc53d",
    "#35d07f",
    "#c77dff",
    "#2de2e6",
    "#ff8fcf",
    "#ff9436",
    "#b5e550",
    "#b08968",
)
EXPORT_DIRECTORY = "exports"
MAX_OPEN_IMAGES = 2
MAX_OVERLAY_PIXELS = 2**23
MAX_MODEL_LOAD_DELAY_SECONDS = 3
PLAIN_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
# The `mimetypes` module reads the Windows registry, in which .js may be text/plain.
STATIC_MIME_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

type Json = dict[str, object]
type ImportEngine = Callable[[], None] | None


class TileQuery(msgspec.Struct, rename="camel"):
    red: int
    green: int
    blue: int
    clip_percent: Annotated[float, msgspec.Meta(ge=0, lt=50)]


class MapQuery(msgspec.Struct):
    left: int
    top: int
    right: int
    bottom: int
    step: Annotated[int, msgspec.Meta(ge=1, le=2**24)] = 1
    zoom: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    style: OverlayStyle = "fill"

    def __post_init__(self) -> None:
        sides = self.right - self.left, self.bottom - self.top
        if math.prod(-(-side // self.step) * self.zoom for side in sides) > MAX_OVERLAY_PIXELS:
            raise ValueError(f"The map must have at most {MAX_OVERLAY_PIXELS:,} pixels.")

    @property
    def window(self) -> Window:
        return self.left, self.top, self.right, self.bottom


class ExportRequest(msgspec.Struct):
    format: ExportFormat


class ProjectApi:
    """The request handlers. Those that need the model respond with 503 while it loads."""

    def __init__(
        self, editor: InteractiveSegmenter, project_directory: Path, import_engine: ImportEngine
    ) -> None:
        self._editor, self._directory = editor, project_directory.absolute()
        # The IDs do not depend on the order of images, so unsent edits stay valid after a restart.
        self._image_ids = [_hash_path(Path(info.name)) for info in editor.image_infos]
        self._edit_log = EditLog(editor, self._image_ids)
        self._open_pyramid = lru_cache(MAX_OPEN_IMAGES)(
            lambda index: DisplayPyramid(editor._open_display_source(index))
        )
        self._export_job: ExportJob | None = None
        self._export_lock = Lock()
        self._page_loaded, self._model_loaded = Event(), Event()
        Thread(target=self._load_model, args=(import_engine,), daemon=True).start()

    def _load_model(self, import_engine: ImportEngine) -> None:
        # Importing PyTorch holds the GIL for seconds, so the page loads first.
        self._page_loaded.wait(MAX_MODEL_LOAD_DELAY_SECONDS)
        try:
            if import_engine:
                import_engine()
            self._editor.get_status()
        finally:  # After a failure, the next status request raises the error again for the page.
            self._model_loaded.set()

    def _require_model(self) -> None:
        if not self._model_loaded.is_set():
            abort(503, "The model is still loading.")

    def _get_image_index(self, image_id: str) -> int:
        if image_id not in self._image_ids:
            abort(404, "The project has no image with this ID.")
        return self._image_ids.index(image_id)

    def _describe_edit_state(self) -> Json:
        editor = self._editor
        return {
            "version": self._edit_log.version,
            "classes": [
                {"name": name, "colour": f"#{bytes(colour).hex()}"}
                for name, colour in zip(editor.class_names, editor.class_colours, strict=False)
            ],
            "canUndo": editor.can_undo,
            "canRedo": editor.can_redo,
        }

    def get_project(self) -> Json:
        return {
            "id": _hash_path(self._directory),
            "name": self._directory.name,
            "palette": CLASS_COLOURS,
            "images": [
                {"id": image_id, "name": Path(info.name).name}
                for image_id, info in zip(self._image_ids, self._editor.image_infos, strict=True)
            ],
            "editState": self._describe_edit_state(),
        }

    def apply_edit(self) -> Json:
        index = self._edit_log.apply_edit(msgspec.json.decode(request.get_data(), type=Edit))
        image_id = None if index is None else self._image_ids[index]
        return {"editState": self._describe_edit_state(), "imageId": image_id}

    def get_status(self) -> Json:
        self._page_loaded.set()
        return {
            "editState": self._describe_edit_state(),
            "model": self._editor.get_status()._asdict() if self._model_loaded.is_set() else None,
            "export": self._export_job and self._export_job.get_status(),
        }

    def get_image(self, image_id: str) -> Json:
        return self._open_pyramid(self._get_image_index(image_id)).describe_image()

    def get_tile(self, image_id: str, level: int, row: int, column: int) -> Response:
        pyramid, query = (
            self._open_pyramid(self._get_image_index(image_id)),
            _parse_query(TileQuery),
        )
        bands = [query.red, query.green, query.blue]
        try:
            jpeg = pyramid.render_tile(level, row, column, bands, query.clip_percent)
        except TilePendingError:
            return Response(status=202)
        return Response(jpeg, mimetype="image/jpeg")

    def get_strokes(self, image_id: str) -> Response:
        geojson = self._editor.export_geojson(self._get_image_index(image_id))
        return Response(geojson, mimetype="application/geo+json")

    def get_map(self, image_id: str) -> Response:
        index, query = self._get_image_index(image_id), _parse_query(MapQuery)
        self._require_model()
        edit_version, revision = self._edit_log.version, self._editor.get_status().revision
        raster = self._editor.render_window(query.window, index, query.step)
        headers = {"Edit-Version": str(edit_version), "Model-Version": str(raster.version)}
        if not raster.is_complete:
            headers["Partial-Revision"] = str(revision)
        png = render_overlay(raster, self._editor.class_colours, query.style, query.zoom)
        return Response(png, mimetype="image/png", headers=headers)

    def get_statistics(self, image_id: str) -> Json:
        index = self._get_image_index(image_id)
        self._require_model()
        fractions, areas, unit, coverage = self._editor.compute_class_areas(index)
        if unit == "px" and sum(areas) > 1e7:  # Keeps the numbers short enough for the panel.
            areas, unit = [area / 1e6 for area in areas], "Mpx"
        rows = zip(self._editor.class_names, fractions, areas, strict=False)
        return {
            "score": self._editor.compute_score(),
            "coverage": coverage,
            "areas": [
                (name, f"{fraction:.1%}\n{format_area(area, unit)}")
                for name, fraction, area in rows
                if fraction
            ],
        }

    def get_object_counts(self, image_id: str) -> Json:
        index, query = self._get_image_index(image_id), _parse_query(MapQuery)
        self._require_model()
        from vgcn.interactive.object_counts import count_objects  # It imports Numba.

        classes = self._editor.render_window(query.window, index, query.step).classes
        if classes.min() == PENDING:
            return {"counts": [], "cutCount": 0}
        shape = self._editor.image_infos[index].full_shape
        counts, cut_count = count_objects(classes, Box.from_window(query.window, shape), shape)
        rows = zip(self._editor.class_names, counts, strict=False)
        return {"counts": [row for row in rows if row[1]], "cutCount": cut_count}

    def get_suggestion(self) -> Json:
        self._require_model()
        if not (location := self._editor.suggest_location()):
            abort(
                409, "There is no location to suggest yet. Draw two classes, and wait for the map."
            )
        return {"imageId": self._image_ids[location.image_index], "x": location.x, "y": location.y}

    def start_export(self, image_id: str) -> Json:
        index = self._get_image_index(image_id)
        format = msgspec.json.decode(request.get_data(), type=ExportRequest).format
        with self._export_lock:
            if self._export_job and self._export_job.state == "running":
                abort(409, "An export is running. Wait for it, or cancel it.")
            directory = self._directory / EXPORT_DIRECTORY
            self._export_job = ExportJob(self._editor, directory, index, format)
            return self._export_job.get_status()

    def cancel_export(self) -> Json:
        if not (job := self._export_job):
            abort(409, "There is no export to cancel.")
        job.request_cancellation()
        return job.get_status()

    def download_export(self) -> Response:
        if not (job := self._export_job) or job.state != "done":
            abort(404, "There is no finished export.")
        return send_file(job.file_path, as_attachment=True)


def create_app(
    editor: InteractiveSegmenter,
    project_directory: Path,
    guard: AccessGuard,
    import_engine: ImportEngine = None,
) -> Flask:
    """Return the WSGI application, with every route below the ``url_prefix`` of ``guard``.

    ``import_engine`` is called in the background, before the model is first used.
    """
    for suffix, mime_type in STATIC_MIME_TYPES.items():
        mimetypes.add_type(mime_type, suffix)
    app = Flask(__name__, static_url_path=guard.url_prefix)
    guard.register_hooks(app)
    app.add_url_rule(f"{guard.url_prefix}/", "page", lambda: app.send_static_file("index.html"))
    api, routes = ProjectApi(editor, project_directory, import_engine), Blueprint("api", __name__)
    routes.get("/project")(api.get_project)
    routes.post("/edits")(api.apply_edit)
    routes.get("/status")(api.get_status)
    routes.get("/suggestion")(api.get_suggestion)
    routes.get("/images/<image_id>")(api.get_image)
    routes.get("/images/<image_id>/tiles/<int:level>/<int:row>/<int:column>")(api.get_tile)
    routes.get("/images/<image_id>/strokes")(api.get_strokes)
    routes.get("/images/<image_id>/map")(api.get_map)
    routes.get("/images/<image_id>/statistics")(api.get_statistics)
    routes.get("/images/<image_id>/objects")(api.get_object_counts)
    routes.post("/images/<image_id>/export")(api.start_export)
    routes.post("/export/cancel")(api.cancel_export)
    routes.get("/export/file")(api.download_export)
    app.register_blueprint(routes, url_prefix=f"{guard.url_prefix}/api")
    for error_type in (HTTPException, ValueError, OSError):
        app.register_error_handler(error_type, _format_error)
    return app


def _format_error(error: Exception) -> ResponseReturnValue:
    """Return a plain-text response. The page drops an edit after a 400, and retries after a 507."""
    if isinstance(error, HTTPException):
        message, status = str(error.description), error.code or 500
    elif isinstance(error, OSError):
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        message, status = "The disk is full. Free some space." if is_disk_full else str(error), 507
    else:
        message, status = str(error), 400
    return message.encode(errors="replace"), status, PLAIN_TEXT


def _parse_query[T](query_type: type[T]) -> T:
    return msgspec.convert(request.args.to_dict(), query_type, strict=False)


def _hash_path(path: Path) -> str:
    return xxh3_64_hexdigest(os.fsencode(path.parent.resolve() / path.name))
