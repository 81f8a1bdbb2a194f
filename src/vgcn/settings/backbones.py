"""The settings of a backbone: a pretrained network that adds features to graphs."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

from vgcn.settings.checks import check_integer, check_number

AUTO = "auto"
NONE = "none"
DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
LARGE_BACKBONE = "facebook/dinov2-base"
PINNED_REVISIONS = {
    DEFAULT_BACKBONE: DEFAULT_REVISION,
    LARGE_BACKBONE: "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}
FINE_TUNED_MARKER = "+"  # In a revision, before the hash of the fine-tuned program.
MAX_INPUT_SIDE = 4096  # In backbone pixels.
MAX_SCALE = 16
MAX_WIDTH = 2**20
# Maps each key in stored files to its field of `BackboneConfig`.
STORED_FIELDS = {
    "revision": "revision",
    "width": "feature_width",
    "bands": "rgb_channels",
    "side": "input_side",
    "scale": "scale",
    "columns": "column_count",
    "digest": "projection_digest",
    "evidence": "logit_column_count",
}


def parse_backbone_option(name: str, value: object) -> str:
    """Return `AUTO`, `NONE`, or the name or directory that ``value`` gives."""
    if value is None:
        return NONE
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)):
        raise ValueError(
            f"{name} must be auto, none, a Hugging Face name or a directory, not {value!r}."
        )
    return text.lower() if text.lower() in (AUTO, NONE) else text


def resolve_backbone_name(name: str, value: object) -> str | None:
    """Return the backbone of a graph. Without labels to test it on, `AUTO` is the default one."""
    return {NONE: None, AUTO: DEFAULT_BACKBONE}.get(
        text := parse_backbone_option(name, value), text
    )


@dataclass(frozen=True)
class BackboneConfig:
    """How a backbone is applied to images, and which node columns it fills. It holds no weights.

    Attributes:
        revision: The commit of a hub model, or a hash of a directory's files. Fine-tuning appends
            to it, so that graphs of the original backbone are not taken for the model's.
        feature_width: The width of a token or patch, from the last block or from two blocks.
        rgb_channels: The image's channels, from 0, that the backbone takes as red, green and blue.
        input_side: In backbone pixels, the side of the resized image, or at most that of a window.
        scale: Backbone pixels per image pixel for sliding windows. None resizes the whole image.
        column_count: The node columns that hold each region's mean patch, after any projection.
        projection_digest: A hash of the model's projection, or "" for unprojected patches.
        logit_column_count: Further node columns, which only graph sets that were built for a
            model of format 4 or 5 have. Models ignore them.
    """

    revision: str
    feature_width: int
    rgb_channels: tuple[int, ...]
    input_side: int
    scale: float | None = None
    column_count: int = 0
    projection_digest: str = ""
    logit_column_count: int = 0

    @property
    def has_raw_columns(self) -> bool:
        """Whether the node columns are the unprojected patches."""
        return self.column_count == self.feature_width and not self.projection_digest

    def with_columns(self, column_count: int, projection_digest: str = "") -> Self:
        return replace(
            self,
            column_count=column_count,
            projection_digest=projection_digest,
            logit_column_count=0,
        )

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in STORED_FIELDS.items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields = {STORED_FIELDS[key]: value for key, value in saved.items()}
        config = cls(rgb_channels=tuple(fields.pop("rgb_channels")), **fields)
        sizes = config.feature_width, config.column_count, config.logit_column_count
        for size in (*config.rgb_channels, *sizes):
            check_number("a backbone size", check_integer("a backbone size", size, 0), 0, MAX_WIDTH)
        check_number("its backbone's side", config.input_side, 1, MAX_INPUT_SIDE)
        check_number("its backbone's scale", config.scale or 1, 1e-9, MAX_SCALE)
        return config
