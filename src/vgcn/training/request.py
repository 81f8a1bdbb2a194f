"""The user's options for one training run, checked and resolved."""

from dataclasses import dataclass
from typing import Any

from vgcn.nn.hardware import Hardware
from vgcn.nn.registry import ModelSpec, get_model_spec
from vgcn.settings.inputs import ReadOptions
from vgcn.settings.models import CUSTOM_MODEL, ModelLike


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """What the user asked for. A `Plan` settles everything that this leaves open.

    Attributes:
        fine_tune: None leaves it to the plan.
        validation_fraction: None leaves it to the plan.
        graph_options: The fields of `GraphSettings` that the user gave.
        recipe_options: The fields of `Recipe` that the user gave.
    """

    task: str
    model: ModelLike
    preset: str
    backbone: str
    fine_tune: bool | None
    augment: bool
    validation_fraction: float | None
    graph_options: dict[str, Any]
    recipe_options: dict[str, Any]
    seed: int
    read_options: ReadOptions
    hardware: Hardware
    threads: int
    verbose: bool

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else CUSTOM_MODEL

    @property
    def needs_gradient_descent(self) -> bool:
        """Whether the user gave an option that only a model with training steps can follow."""
        return bool(self.recipe_options.keys() - {"flips"})

    def get_model_spec(self, name: str) -> ModelSpec:
        """Return the registry entry of a plan's model, which may be the user's network."""
        return get_model_spec(self.model if name == CUSTOM_MODEL else name, self.task)

    def to_json(self) -> dict[str, Any]:
        """Return the options that bear on the result, by the names that the user knows."""
        return {
            "model": self.model_name,
            "preset": self.preset,
            "backbone": self.backbone,
            "fine_tune": self.fine_tune,
            "augment": self.augment,
            "validation_fraction": self.validation_fraction,
            "seed": self.seed,
            **self.graph_options,
            **self.recipe_options,
        }
