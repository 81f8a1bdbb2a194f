"""A trained model on this machine.

The estimators add training to this. Commands that only predict use it alone, since importing
scikit-learn would take a third of their time. PyTorch is imported on first use, since a linear
probe needs it only for a GPU.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from vgcn.backbones.extractor import MODEL_BACKBONES, FeatureExtractor
from vgcn.graphs.backbone_features import convert_backbone_columns
from vgcn.graphs.graphset import GraphSet
from vgcn.io.sizes import compute_resize_factor
from vgcn.prediction.trained_model import EpochLog, TrainedModel
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS, ReadOptions, get_user_mask
from vgcn.settings.option_format import select_wording
from vgcn.settings.plan import Plan
from vgcn.settings.training import Recipe
from vgcn.superpixels.regions import count_halvings

if TYPE_CHECKING:
    from torch import nn

    from vgcn.nn.hardware import Hardware


class Predictor:
    trained_: TrainedModel
    device: str = "auto"
    precision: str = "auto"
    n_jobs: int | None = -1
    mask: object = None
    channel_axis: int | None = None
    verbose: bool = False

    @property
    def classes_(self) -> np.ndarray:
        return self.trained_.classes

    @property
    def plan_(self) -> Plan:
        return self.trained_.plan

    @property
    def settings_(self) -> GraphSettings:
        if extractor := self.trained_.extractor:
            key = self.backbone_, extractor.config.revision, extractor.config.feature_width
            MODEL_BACKBONES[key] = extractor.backbone
        return self.plan_.settings

    @property
    def backbone_(self) -> str | None:
        return self.plan_.settings.backbone

    @property
    def recipe_(self) -> Recipe:
        return self.plan_.recipe

    @property
    def network_(self) -> nn.Module:
        model = self.trained_.model
        return model if model.backbone or not model.encoder else model.encoder

    @property
    def history_(self) -> list[EpochLog]:
        return self.trained_.history

    def _prepare_hardware(self) -> Hardware:
        """Return the device and precision of prediction, and move the model there."""
        from vgcn.nn.hardware import choose_hardware

        hardware, network = choose_hardware(self.device, self.precision), self.network_
        if network.training or next(network.parameters()).device != hardware.device:
            self.trained_.model.to(hardware.device).eval()
        return hardware

    def _prepare_extractor(self) -> FeatureExtractor | None:
        """Return the model's backbone, if any, on the device of prediction."""
        from vgcn.nn.device_backbone import place_extractor
        from vgcn.nn.hardware import choose_hardware

        extractor = self.trained_.extractor
        return extractor and place_extractor(
            extractor, choose_hardware(self.device, self.precision)
        )

    def _make_read_options(self, reading: dict[str, Any], *, for_map: bool = False) -> ReadOptions:
        """Check that the model can take images, and combine ``reading`` with its own mask."""
        self._check_fitted()
        self._check_default_regions()
        if not reading and self.mask is None and not for_map:
            return DEFAULT_READ_OPTIONS
        mask = reading.get("mask", self.mask)
        is_tissue = mask is not None and get_user_mask(mask) is None
        if is_tissue and not (for_map or self.plan_.settings.mask or self.trained_.legend):
            raise ValueError("The model was not trained on tissue alone, so that mask is for maps.")
        return ReadOptions.from_keywords(**reading | {"mask": mask})._replace(for_map=for_map)

    def _convert_graphs(self, graphs: GraphSet, reading: dict[str, Any]) -> GraphSet:
        """Return the user's ``graphs`` as the model takes them, or raise `ValueError`."""
        self._check_fitted()
        if reading:
            raise ValueError(
                f"{min(reading)} acts on pixels, and a graph set has none. Give the images."
            )
        if not len(graphs):
            raise ValueError("There are no images: the graph set is empty.")
        if not graphs.settings.own_regions:
            self._check_default_regions()
        graphs = convert_backbone_columns(graphs, self.trained_.extractor)
        settings = self.trained_.input_settings
        differences = list_graph_differences(settings, graphs.settings, graphs.max_image_area)
        if not differences and graphs.num_features != (expected := len(self.trained_.feature_mean)):
            differences = [f"{graphs.num_features} features instead of {expected}"]
        if differences := differences or _list_size_differences(settings, graphs):
            raise ValueError(
                f"The graphs were built with {', '.join(differences)}. Give the images"
                + select_wording(
                    ".", ", or use images_to_graphs(images, settings=model.settings_)."
                )
            )
        return graphs

    def _check_default_regions(self) -> None:
        if self.plan_.settings.own_regions:
            raise ValueError(
                "The model was trained on your own regions, so it needs graphs of such regions. "
                "Build them in Python, with labels= or seeds= and settings=model.settings_."
            )

    def _check_fitted(self) -> None:
        """Do nothing, since only an estimator can lack its model."""


@lru_cache(maxsize=8)
def list_graph_differences(expected: GraphSettings, actual: GraphSettings, area: int) -> list[str]:
    """Return a phrase for each setting that gives images of ``area`` pixels different graphs."""
    halvings = {count_halvings(expected, area), count_halvings(actual, area)}
    differences = expected.list_differences(actual, reduced=any(halvings))
    if not differences and len(halvings) > 1:
        return [f"the regions of algorithm_version {actual.algorithm_version}"]
    return differences


def _list_size_differences(expected: GraphSettings, graphs: GraphSet) -> list[str]:
    """Report images that the model would have resized, since texture depends on the size."""
    if graphs.settings is expected or graphs.settings == expected or not graphs.layout.has_texture:
        return []
    for height, width in np.unique(graphs.arrays.sizes[:, 2:], axis=0).tolist():
        if not 2 / 3 <= compute_resize_factor(height * width, expected) <= 3 / 2:
            return [f"images of {width}x{height}, which the model would have resized"]
    return []
