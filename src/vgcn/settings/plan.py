"""The decisions of a training run, as one value."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vgcn.settings.graphs import GraphSettings
from vgcn.settings.training import Recipe

CLASSIFICATION = "classification"  # One label per image.
SEGMENTATION = "segmentation"  # Labels on the nodes.
# The fields of `Plan` that are stored as they are, under the key of the same name.
PLAIN_KEYS = (
    "task",
    "model",
    "architecture",
    "symmetries",
    "projection_width",
    "probe_temperature",
    "uses_validation",
    "uses_position",
    "uses_cells",
    "uses_exemplars",
    "zooms",
    "reasons",
)


class FineTuning(NamedTuple):
    """How a backbone is trained before the graphs get its features. Fields are the stored keys."""

    layer_fraction: float  # Of its linear and convolutional layers, from the last.
    relative_rate: float  # The peak learning rate of a layer, over the RMS of its weights.
    step_count: int  # It is rounded to whole epochs.
    batch_size: int  # In images, or in a segmenter's windows.
    symmetries: list[int]  # The dihedral transforms of the backbone's input.


class FirstPassSettings(NamedTuple):
    """A linear probe's first pass at half the resolution. Fields are the stored keys."""

    temperature: float  # The divisor that calibrates its logits.
    min_confidence: float  # Below this, an image gets the full pass.


class ObjectSettings(NamedTuple):
    """The decisions that only an instance model needs. The field names are the stored keys."""

    scale: float  # The factor, of at most 1, by which each image is resized.
    min_contrast: list[float]  # Per channel: the narrowest normalized range that is stretched.
    min_area: float  # Of an object, in pixels after resizing.
    is_partial: bool  # Whether training ignores undrawn areas that look like objects.
    min_confidence: float = 0.65  # Of an object: the mean probability of its pixels.
    channel_weights: Sequence[float] = ()  # They give the brightness that outlines follow.


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that is decided before training. `fit_plan` follows it and decides nothing.

    Attributes:
        task: `CLASSIFICATION` or `SEGMENTATION`.
        model: A name in the model registry, or ``"own"`` for the user's network.
        settings: The resolved graph settings, including any backbone.
        recipe: The optimiser, augmentation and inference settings.
        architecture: The network's keyword arguments, in JSON types.
        symmetries: The dihedral transforms to train on, starting with the identity.
        projection_width: The number of principal components of the backbone's patches that each
            node gets.
        probe_temperature: The divisor that calibrates the linear probe on the backbone.
        uses_validation: Whether the validation split stays out of training.
        uses_position: Whether a segmenter reads each region's position in the image.
        uses_cells: Whether a segmenter's regions grow in the cells of a fixed grid. Otherwise
            they grow on the whole image, as those of a `GraphSet` do.
        uses_exemplars: Whether a multiple-instance network starts from exemplar regions.
        zooms: The factors on the region size at which each training window gets a graph.
        fine_tuning: How the backbone is fine-tuned, or None if it is frozen.
        first_pass: The settings of a first pass at half the resolution, or None.
        objects: The settings of an instance model, or None.
        reasons: A sentence for each decision, by the decision's name.

    Examples:
        >>> import numpy as np, vgcn
        >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
        >>> plan = vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4).plan_
        >>> plan.model, plan.reasons["model"]
        ('vgcn-geo', 'It is the default classifier.')
    """

    task: str
    model: str
    settings: GraphSettings
    recipe: Recipe
    architecture: dict[str, Any] = field(default_factory=dict)
    symmetries: list[int] = field(default_factory=lambda: [0])
    projection_width: int = 0
    probe_temperature: float = 1.0
    uses_validation: bool = True
    uses_position: bool = True
    uses_cells: bool = False
    uses_exemplars: bool = False
    zooms: list[float] = field(default_factory=lambda: [1.0])
    fine_tuning: FineTuning | None = None
    first_pass: FirstPassSettings | None = None
    objects: ObjectSettings | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def has_undrawn_objects(self) -> bool:
        return bool(self.objects and self.objects.is_partial)

    def to_json(self) -> dict[str, Any]:
        nested = {"settings": self.settings.to_json(), "recipe": self.recipe.to_json()}
        if self.fine_tuning:
            nested["fine_tuning"] = self.fine_tuning._asdict()
        if self.first_pass:
            nested["first_pass"] = self.first_pass._asdict()
        if self.objects:
            nested["objects"] = self.objects._asdict()
        return {key: getattr(self, key) for key in PLAIN_KEYS} | nested

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(
            settings=GraphSettings.from_json(saved["settings"]),
            recipe=Recipe(**saved["recipe"]),
            fine_tuning=FineTuning(**saved["fine_tuning"]) if "fine_tuning" in saved else None,
            first_pass=FirstPassSettings(**saved["first_pass"]) if "first_pass" in saved else None,
            objects=ObjectSettings(**saved["objects"]) if "objects" in saved else None,
            **{key: saved[key] for key in PLAIN_KEYS if key in saved},
        )
