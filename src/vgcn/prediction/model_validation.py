"""Checks of a model from a file, since the kernels trust it and old formats have no checksum."""

import numpy as np

from vgcn.datasets.image_hashes import HASH_BYTES
from vgcn.features.blocks import get_layout_from_settings
from vgcn.prediction.trained_model import TrainedModel
from vgcn.settings.checks import check_number
from vgcn.settings.models import INSTANCE_MODEL

MAX_ZERO_FRACTION = 0.2  # Of a valid network's weights, in arrays that are all zeros.


def check_arrays(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError("some of its numbers are not finite")
        if name.endswith("running_var") and array.min() < 0:
            raise ValueError(f"{name} is negative")


def check_weights(weights: dict[str, np.ndarray], architecture: dict[str, int | list]) -> None:
    """Check the weights of one of vgcn's own networks, before the network is allocated."""
    max_length = max(max(weight.shape, default=1) for weight in weights.values())
    if _find_max_size(architecture) > max_length:
        raise ValueError("its architecture does not match its weights")
    zero_count = sum(w.size for w in weights.values() if w.size and not (w.item(0) or w.any()))
    if zero_count > MAX_ZERO_FRACTION * sum(weight.size for weight in weights.values()):
        raise ValueError("whole layers of it are zero")


def _find_max_size(value: object) -> float:
    """Return the largest number in nested lists and dicts."""
    if isinstance(value, dict):
        return _find_max_size(list(value.values()))
    if isinstance(value, list | tuple):
        return max(map(_find_max_size, value), default=0)
    return value if isinstance(value, int | float) else 0


def check_consistency(trained: TrainedModel) -> None:
    """Raise `ValueError` unless the parts of ``trained`` agree with each other."""
    layout, mean = get_layout_from_settings(trained.input_settings), trained.feature_mean
    classes, symmetries = trained.classes.tolist(), trained.plan.symmetries
    identities, feature_width = trained.training_identities, 0
    if (mean.dtype, mean.shape) != (np.float32, (len(layout.names) or len(mean),)):
        raise ValueError("its features are not those that its settings name")
    if trained.classes.ndim != 1 or len(set(classes)) != len(classes):
        raise ValueError("its classes are not distinct")
    if {*map(type, symmetries)} != {int} or not {*symmetries} <= {*range(8)}:
        raise ValueError("its symmetries are not numbers from 0 to 7")
    if not 0 < trained.temperature < np.inf:
        raise ValueError("its temperature is not a positive number")
    if identities is not None and (identities.dtype, identities.ndim) != (np.uint64, 1):
        raise ValueError("its list of training images has the wrong type")
    if (hashes := trained.training_hashes) is not None:
        if (hashes.dtype, hashes.shape[1:]) != (np.uint8, (HASH_BYTES,)) or not len(hashes):
            raise ValueError("its hashes of the training images have the wrong type")
        if trained.training_ground:
            trained.training_ground.check_consistency(len(hashes))
    if legend := trained.legend:
        lengths = {len(part) for part in (legend.values, legend.colours) if part is not None}
        if list(legend.classes) != classes or lengths - {len(classes)}:
            raise ValueError("its legend is not that of its classes")
    if (trained.plan.model == INSTANCE_MODEL) != bool(objects := trained.plan.objects) or (
        objects
        and not (
            0 < objects.scale <= 1 <= objects.min_area
            and len(objects.min_contrast) == layout.channels
            and min(objects.min_contrast) > 0
            and len(objects.channel_weights)
            == (layout.channels if "mask_radius" in trained.plan.architecture else 0)
        )
    ):
        raise ValueError("its object settings are invalid")
    if extractor := trained.extractor:
        config, backbone, probe = extractor.config, extractor.backbone, trained.probe_matrix
        feature_width = config.feature_width
        if (
            np.asarray(extractor.projection).shape
            != (feature_width + 1, trained.plan.projection_width)
            or (probe is not None and probe.shape != (2 * feature_width + 1, len(classes)))
            or feature_width not in (backbone.width, backbone.width * backbone.depths)
            or len(config.rgb_channels) != 3
            or max(config.rgb_channels) >= layout.channels
        ):
            raise ValueError("its backbone does not fit its features")
    if first_pass := trained.first_pass:
        first_pass.detector.check_compatibility(feature_width, 0)
        if first_pass.matrix.shape != (2 * feature_width + 1, len(classes)):
            raise ValueError("its first pass does not fit its backbone and classes")
        check_number("its first pass's min_confidence", first_pass.min_confidence, 0, 1)
    if trained.embedding_ood_detector:
        trained.embedding_ood_detector.check_compatibility(feature_width, 0)
    if trained.ood_detector:
        trained.ood_detector.check_compatibility(len(mean), layout.channels if layout.blocks else 0)
