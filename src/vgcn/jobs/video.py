"""Classify the frames of a video file."""

from contextlib import nullcontext
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from vgcn._progress import open_progress_bar
from vgcn.io.video import open_video_writer, read_frames
from vgcn.jobs.files import PROBABILITY_DECIMALS
from vgcn.prediction.image_predictor import ImagePredictor
from vgcn.viz.classes import draw_frame


class FrameRow(NamedTuple):
    path: str
    label: object
    confidence: float
    frame: int
    seconds: float
    unfamiliar: bool | None
    probabilities: list[float]


def predict_video(
    model: ImagePredictor, path: Path, overlay_path: Path | None, read_options: dict[str, Any]
) -> list[FrameRow]:
    """Return one row per frame. Return and write nothing unless every frame decodes."""
    frames, model_frames = tee(read_frames(path))
    predictions = model.stream(
        (frame.pixels for frame in model_frames), name=str(path), **read_options
    )
    rows = []
    with (
        open_video_writer(overlay_path) if overlay_path else nullcontext() as write_frame,
        open_progress_bar("Frames", model.verbose) as progress,
    ):
        for index, (frame, prediction) in enumerate(zip(frames, predictions, strict=True)):
            probabilities = prediction.probabilities.round(PROBABILITY_DECIMALS).tolist()
            row = FrameRow(
                path=str(path),
                label=prediction.label,
                confidence=max(probabilities),
                frame=index,
                seconds=round(frame.seconds, 4),
                unfamiliar=prediction.unfamiliar,
                probabilities=probabilities,
            )
            rows.append(row)
            if write_frame:
                assert prediction.graph.labels is not None
                warning = ", unfamiliar" if row.unfamiliar else ""
                caption = f"{row.label} ({row.confidence:.0%}){warning}"
                pixels = draw_frame(frame.pixels, prediction.graph.labels, caption)
                write_frame(frame._replace(pixels=pixels))
            progress(index + 1, None)
    return rows
