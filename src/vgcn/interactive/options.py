"""The keyword options of `InteractiveSegmenter`, checked without importing PyTorch."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from vgcn._threads import count_threads
from vgcn.interactive.project_files import Options
from vgcn.io.images import ImageLike, as_images
from vgcn.settings.backbones import AUTO
from vgcn.settings.declaration import GRAPHS_TOPIC, READING_TOPIC, REGIONS_TOPIC, get_setting_fields
from vgcn.settings.graphs import MUTUALLY_EXCLUSIVE_SETTINGS, GraphSettings
from vgcn.settings.inputs import get_user_mask
from vgcn.storage.files import is_path

GRAPH_OPTION_NAMES = [
    setting.name
    for setting in get_setting_fields(GraphSettings, READING_TOPIC, REGIONS_TOPIC, GRAPHS_TOPIC)
]
ANNOTATION_OPTION_NAMES = ("class_field", "ignore", "class_map", "background")
OTHER_OPTION_NAMES = ("backbone", "channel_axis", "n_jobs", "random_state")  # Fits use no seed.


class EditorOptions(NamedTuple):
    graph_options: dict  # Fields of `GraphSettings`, in JSON types.
    annotation_options: dict
    backbone: str
    channel_axis: int | None
    threads: int

    @classmethod
    def from_keywords(cls, options: dict, stored: Options) -> Self:
        """Check ``options``, which override the graph options that the project has ``stored``."""
        names = [*GRAPH_OPTION_NAMES, *ANNOTATION_OPTION_NAMES, *OTHER_OPTION_NAMES]
        if unknown := (options.keys() - names) | (stored.keys() - GRAPH_OPTION_NAMES):
            raise ValueError(f"There is no option {min(unknown)}. The options are {names}.")
        given = {name: value for name, value in options.items() if value is not None}
        if get_user_mask(given.get("mask")) is not None:
            raise ValueError("mask must be 'tissue' or None, since one mask cannot fit all images.")
        replaced = {n for pair in MUTUALLY_EXCLUSIVE_SETTINGS if given.keys() & pair for n in pair}
        graph_options: dict = {name: stored[name] for name in stored if name not in replaced}
        graph_options |= {name: given[name] for name in GRAPH_OPTION_NAMES if name in given}
        settings = GraphSettings(**graph_options)
        return cls(
            {name: np.asarray(getattr(settings, name)).tolist() for name in graph_options},
            {name: given[name] for name in ANNOTATION_OPTION_NAMES if name in given},
            str(given.get("backbone", AUTO)),
            given.get("channel_axis"),
            count_threads(options.get("n_jobs", -1)),
        )

    def list_images(self, images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
        """Return a list of paths and HxWxC arrays. An array of two or three axes is one image."""
        is_single = is_path(images) or isinstance(images, bytes) or not isinstance(images, Iterable)
        if getattr(images, "ndim", 0) == 4:
            return list(as_images(images, self.channel_axis))  # type: ignore[arg-type]
        items = [images] if is_single or getattr(images, "ndim", 0) in (2, 3) else list(images)  # type: ignore[arg-type]
        return list(as_images(items, self.channel_axis)) if items else []  # type: ignore[arg-type]
