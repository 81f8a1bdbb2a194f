"""Export a map or the model in a background thread, with progress and cancellation."""

import logging
from concurrent.futures import CancelledError
from itertools import chain, count
from pathlib import Path
from threading import Event, Thread
from typing import Literal

from vgcn.interactive.segmenter import InteractiveSegmenter

type ExportFormat = Literal["tif", "geojson", "gpkg", "png", "svg", "model"]


class ExportJob:
    """One export to a new file in ``output_directory``. It starts when it is constructed."""

    def __init__(
        self,
        editor: InteractiveSegmenter,
        output_directory: Path,
        image_index: int,
        format: ExportFormat,
    ) -> None:
        image_stem = Path(editor.image_infos[image_index].name).stem
        name = "model" if format == "model" else f"{image_stem}-map.{format}"
        first_path = output_directory / name
        numbered_paths = (first_path.with_stem(f"{first_path.stem}-{i}") for i in count(2))
        self.path = next(path for path in chain([first_path], numbered_paths) if not path.exists())
        self.file_path = self.path
        self.state, self._message = "running", f"Computing {self.path.name}…"
        self._progress: float | None = None
        self._cancelled = Event()
        Thread(target=self._run_export, args=(editor, image_index, format), daemon=True).start()

    def get_status(self) -> dict[str, object]:
        return {"state": self.state, "progress": self._progress, "message": self._message}

    def request_cancellation(self) -> None:
        self._cancelled.set()

    def _report_progress(self, completed_count: int, total_count: int) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        # After the last tile the file is written, which reports no progress.
        self._progress = completed_count / total_count if completed_count < total_count else None

    def _run_export(
        self, editor: InteractiveSegmenter, image_index: int, format: ExportFormat
    ) -> None:
        try:
            if format == "model":
                from vgcn.prediction.model_file import MODEL_FILE

                segmenter = editor.export_segmenter(progress=self._report_progress)
                self._report_progress(1, 1)
                segmenter.save(self.path)
                self.file_path = self.path / MODEL_FILE
            else:
                editor.export_map(self.path, image_index, progress=self._report_progress)
                if self._cancelled.is_set():
                    self.path.unlink()
                    raise CancelledError
            self._message, self.state = f"Saved as {self.path}", "done"
        except CancelledError:
            self._message, self.state = "The export was cancelled.", "cancelled"
        except Exception as error:
            if not isinstance(error, ValueError | OSError):
                logging.getLogger(__name__).exception("The export failed.")
            self._message, self.state = f"The export failed: {error}", "failed"
