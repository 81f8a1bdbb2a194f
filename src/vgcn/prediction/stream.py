"""Classify the frames of a video as they arrive."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vgcn.graphs.graph import Graph
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.tracker import RegionTracker
from vgcn.io.images import ImageLike
from vgcn.prediction.ood_detection import Assessment


class FramePrediction(NamedTuple):
    """The prediction of `VGCNClassifier.stream` for one frame.

    Attributes:
        label: The most probable class.
        confidence: The probability of ``label``.
        probabilities: The probability of each class, in the order of the model's ``classes_``.
        graph: The graph of the frame.
        cut: Whether the frame starts a new shot.
        unfamiliar: Whether the frame is out-of-distribution. None if the model has no detector.

    Examples:
        >>> import numpy as np, vgcn
        >>> graph = vgcn.image_to_graph(np.zeros((8, 8, 3), np.uint8), 4)
        >>> frame = vgcn.FramePrediction("cat", 0.9, np.array([0.9, 0.1]), graph, True, False)
        >>> frame.label, frame.confidence
        ('cat', 0.9)
    """

    label: str | int | float
    confidence: float
    probabilities: np.ndarray
    graph: Graph
    cut: bool
    unfamiliar: bool | None


def classify_frames(
    classes: np.ndarray,
    assess: Callable[[GraphSet], Assessment],
    tracker: RegionTracker,
    frames: Iterable[ImageLike],
    name: str,
) -> Iterator[FramePrediction]:
    """Yield a prediction per frame. ``name`` identifies the video in error messages."""
    import torch

    labels = classes.tolist()
    for frame_index, frame in enumerate(frames):
        try:
            graph = tracker(frame)
        except ValueError as error:
            raise ValueError(f"Frame {frame_index} of {name}: {error}") from error
        # One graph gains little from PyTorch's threads, and they would busy-wait on the cores
        # that segment the next frame.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            (probabilities,), unfamiliar = assess(GraphSet.of(graph))
        finally:
            torch.set_num_threads(thread_count)
        class_index = int(probabilities.argmax())
        yield FramePrediction(
            label=labels[class_index],
            confidence=float(probabilities[class_index]),
            probabilities=probabilities,
            graph=graph,
            cut=tracker.cut,
            unfamiliar=None if unfamiliar is None else bool(unfamiliar[0]),
        )
