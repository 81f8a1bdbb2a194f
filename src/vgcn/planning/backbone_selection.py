"""Which backbone a plan may use, and the reason for the outcome."""

import logging
from dataclasses import replace

from vgcn.backbones.fetch import UnavailableError
from vgcn.graphs.backbone_features import WHOLE_IMAGE_SIDE, resolve_backbone
from vgcn.nn.defaults import SMALL_IMAGE_AREA
from vgcn.planning.evaluation import (
    MIN_STANDARD_ERRORS,
    OutOfFoldPredictions,
    is_backbone_beneficial,
)
from vgcn.planning.hyperparameters import REQUESTED, Candidate
from vgcn.settings.backbones import AUTO, DEFAULT_BACKBONE, LARGE_BACKBONE, NONE
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import DEFAULT_MODEL, MIL_MODEL, PROBE_MODEL
from vgcn.settings.option_format import format_option
from vgcn.training.data import TrainingData

NO_GAIN = "Held-out training data showed no gain from a backbone."
TOO_LITTLE_DATA = "There is too little training data to test whether a backbone helps."
# In backbone pixels: an image under `fast`, a small image, a bag's region, and windows' overlap.
FAST_INPUT_SIDE = 168
SMALL_INPUT_SIDE = 154
BAG_REGION_SIDE = 28
WINDOW_OVERLAP = 28
WINDOWS_PER_SIDE = 3


class BackboneSelection:
    """The state of the decision on a backbone.

    Attributes:
        name: The backbone that may still be added, or None.
        is_optional: Whether held-out data decides.
    """

    def __init__(self, data: TrainingData) -> None:
        self._data, request, built_with = data, data.request, data.graphs.settings.backbone
        has_time = request.preset == "best" and request.hardware.device.type == "cuda"
        default_name = LARGE_BACKBONE if has_time else DEFAULT_BACKBONE
        self.name: str | None = {AUTO: default_name, NONE: None}.get(
            request.backbone, request.backbone
        )
        is_required = request.model == PROBE_MODEL or request.fine_tune
        self.is_optional = request.backbone == AUTO and not is_required
        self.reason = REQUESTED
        if not data.can_rebuild:
            if request.backbone not in (AUTO, built_with or NONE):
                raise ValueError(
                    f"The graphs were built with {format_option('backbone', built_with or NONE)}, "
                    f"not {request.backbone}. Leave the option out, or train on the images."
                )
            # The reason is saved, so it omits the backbone's name, which may be a private path.
            self.decline(f"The graphs were built with {'a' if built_with else 'no'} backbone.")
        elif self.is_optional and request.model != DEFAULT_MODEL:
            self.decline("A backbone is tested only with the default model.")
        elif self.is_optional and data.median_image_area < SMALL_IMAGE_AREA:
            self.decline("A backbone is not tested on images of under 64x64 pixels.")

    def decline(self, reason: str) -> None:
        self.name, self.is_optional, self.reason = None, False, reason

    def add_to_settings(self, settings: GraphSettings) -> GraphSettings | None:
        """Return ``settings`` with the backbone, or None if it is declined or cannot be fetched."""
        if self.name is None:
            return None
        try:
            return resolve_backbone(
                settings.changed(backbone=self.name), self._data.open_first_image(settings)
            )
        except UnavailableError as error:
            if not self.is_optional:
                raise
            self.decline(f"Trained without a backbone. {error}")
            logging.getLogger("vgcn").warning("There is no backbone, so training goes on without.")
            return None

    def add_to_candidate(
        self, candidate: Candidate, *, uses_windows: bool = False
    ) -> Candidate | None:
        """Return ``candidate`` with the backbone at a scale that suits it, or None without one."""
        settings = self.add_to_settings(candidate.settings)
        if not settings or not settings.pretrained:
            return None
        area = self._data.open_first_image(candidate.settings).area
        preset = self._data.request.preset
        side, scale = FAST_INPUT_SIDE if preset == "fast" else WHOLE_IMAGE_SIDE, None
        if candidate.model == MIL_MODEL and settings.region_size:
            region_side = BAG_REGION_SIDE * side / WHOLE_IMAGE_SIDE
            side, scale = WHOLE_IMAGE_SIDE, min(region_side / settings.region_size, 1)
        elif uses_windows:
            total_side = WINDOWS_PER_SIDE * (side - WINDOW_OVERLAP) + WINDOW_OVERLAP
            scale = min(total_side / area**0.5, 1)
        elif area < SMALL_IMAGE_AREA and preset != "best":  # It has no detail to lose.
            side = min(side, SMALL_INPUT_SIDE)
        config = replace(settings.pretrained, input_side=side, scale=scale)
        return Candidate(candidate.model, replace(settings, pretrained=config))

    def decide(
        self,
        backbone: OutOfFoldPredictions,
        base: OutOfFoldPredictions,
        min_standard_errors: float = MIN_STANDARD_ERRORS,
    ) -> None:
        """Keep an optional backbone only if it is beneficial."""
        if not is_backbone_beneficial(backbone, base, min_standard_errors):
            self.decline(NO_GAIN)
            return
        self.reason = (
            f"It improved the held-out predictions. Alone it had {backbone.error:.1%} errors, and "
            f"the regions' own features had {base.error:.1%}."
        )
