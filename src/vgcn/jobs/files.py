"""Classify any number of files in bounded memory."""

from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vgcn.graphs.build import UnusableImagesError
from vgcn.prediction.image_predictor import ImagePredictor

FILE_CHUNK_SIZE = 2**14
PROBABILITY_DECIMALS = 6


class FilePrediction(NamedTuple):
    path: str
    label: object
    confidence: float
    unfamiliar: bool | None
    probabilities: list[float]  # In the order of the model's classes.


def predict_files(
    model: ImagePredictor,
    paths: list[Path],
    on_error: Callable[[int, str], None],
    read_options: dict[str, Any],
) -> Iterator[FilePrediction]:
    """Yield a prediction for each usable file, in order. Pass the others to ``on_error``."""
    failed_indices = set[int]()

    def report_error(index: int, message: str) -> None:
        failed_indices.add(index)
        on_error(index, message)

    for start in range(0, len(paths), FILE_CHUNK_SIZE):
        chunk = paths[start : start + FILE_CHUNK_SIZE]
        failed_indices.clear()
        try:
            probabilities, unfamiliar = model.assess_valid_images(chunk, report_error, read_options)
        except UnusableImagesError:
            continue
        rounded = probabilities.round(PROBABILITY_DECIMALS)
        yield from map(
            FilePrediction,
            (str(path) for index, path in enumerate(chunk) if index not in failed_indices),
            model.classes_[probabilities.argmax(1)].tolist(),
            rounded.max(1).tolist(),
            repeat(None, len(rounded)) if unfamiliar is None else unfamiliar.tolist(),
            map(np.ndarray.tolist, rounded),
            strict=True,
        )
