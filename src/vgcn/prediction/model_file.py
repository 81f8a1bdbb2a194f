"""The model file: every stored key, and the migration of older formats."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vgcn.annotations.annotation import Legend
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.backbones.runtime import Backbone
from vgcn.io.scaling import DEFAULT_PEAKS
from vgcn.prediction.first_pass import FirstPass
from vgcn.prediction.model_validation import check_arrays, check_consistency
from vgcn.prediction.ood_detection import EmbeddingOODDetector, OODDetector, RegionOODDetector
from vgcn.prediction.trained_model import ProbeWeights, TrainedModel
from vgcn.prediction.training_ground import TrainingGround
from vgcn.settings.backbones import AUTO
from vgcn.settings.inputs import INPUT_KEYS, convert_lists_to_tuples
from vgcn.settings.models import CUSTOM_MODEL, PROBE_MODEL, UNET_MODEL, ModelLike, get_model_family
from vgcn.settings.plan import CLASSIFICATION, SEGMENTATION, Plan
from vgcn.storage.archive import read_archive, read_header, write_archive
from vgcn.storage.files import PathLike

if TYPE_CHECKING:
    from vgcn.nn.graph_model import GraphModel

KIND = "model"
FORMAT_VERSION = 6
MODEL_FILE = "model.safetensors"
# Parts of the plan that stand at the top level of the header, and of its settings under "input".
HEADER_PLAN_KEYS = ("architecture", "settings", "recipe", "symmetries")
LEGEND_KEYS = ("classes", "values", "colours", "ignored", "class_map")  # In field order.
INSTANCES_KEY = "has_instances"  # Of the legend. It is absent unless it is true.
DETECTOR_KEYS = ("columns", "centre", "whitening", "threshold", "needs_colour")  # Likewise.

type Arrays = dict[str, np.ndarray]


def get_model_path(directory: PathLike) -> Path:
    return Path(directory) if Path(directory).is_file() else Path(directory) / MODEL_FILE


def holds_probe_only(directory: PathLike) -> bool:
    """Return whether a file's plan is a linear probe alone. An invalid file gives False."""
    with suppress(ValueError, OSError, LookupError, TypeError):
        header = read_header(get_model_path(directory), KIND, FORMAT_VERSION)
        return header["plan"]["model"] == PROBE_MODEL
    return False


def save_trained_model(trained: TrainedModel, directory: PathLike, options: dict[str, Any]) -> None:
    """Write ``trained`` and the estimator's ``options`` to `MODEL_FILE` in ``directory``."""
    from vgcn.prediction.network_file import write_network

    plan, model = trained.plan.to_json(), trained.model
    header = {key: plan.pop(key) for key in HEADER_PLAN_KEYS}
    header |= {
        "model": trained.family,
        "plan": plan,
        "input": {key: header["settings"].pop(key) for key in INPUT_KEYS},
        "options": {name: np.asarray(value).tolist() for name, value in options.items()},
        "classes": trained.classes.tolist(),
        "history": trained.history,
        "temperature": trained.temperature,
        "legend": trained.legend and _write_legend(trained.legend),
    }
    arrays: dict[str, np.ndarray | None] = {"backbone/head": trained.probe_matrix}
    if model.encoder:
        header["architecture"], weights = write_network(model.encoder, trained.plan)
        prefix = "network/inner." if model.probe else "network/"
        arrays |= {prefix + key: weight for key, weight in weights.items()}
    if model.probe:
        arrays["network/trust"] = model.encoder_weight.numpy(force=True)
    arrays |= {
        "feature_mean": np.append(trained.feature_mean, trained.probe_mean),
        "seen": trained.training_identities,
        "hashes": trained.training_hashes,
    }
    if ground := trained.training_ground:
        arrays |= {f"ground/{key}": array for key, array in ground._asdict().items()}
    detectors = {"familiarity": trained.ood_detector, "content": trained.embedding_ood_detector}
    if first_pass := trained.first_pass:
        arrays["backbone/first_head"], detectors["first_content"] = (
            first_pass.matrix,
            first_pass.detector,
        )
    for prefix, detector in detectors.items():
        values = zip(DETECTOR_KEYS, vars(detector).values(), strict=True) if detector else ()
        arrays |= {f"{prefix}/{key}": np.asarray(value) for key, value in values}
    if extractor := trained.extractor:
        header["backbone"] = extractor.backbone.to_json()
        arrays["backbone/program"] = extractor.backbone.program
        arrays["backbone/projection"] = extractor.projection
        # The user may have named the backbone by a local path, which stays private.
        header["settings"]["backbone"] = extractor.backbone.name
        if options["backbone"] != AUTO:
            header["options"]["backbone"] = extractor.backbone.name
    header = {key: value for key, value in header.items() if value is not None}
    present = {key: array for key, array in arrays.items() if array is not None}
    write_archive(Path(directory) / MODEL_FILE, KIND, FORMAT_VERSION, header, present)


def load_trained_model(
    directory: PathLike, custom_model: ModelLike | None = None
) -> tuple[TrainedModel, dict[str, Any]]:
    """Return the model in a file of any format, and the estimator's saved options."""
    path = get_model_path(directory)
    if not custom_model and read_header(path, KIND, FORMAT_VERSION).get("model") == CUSTOM_MODEL:
        raise ValueError(f"{path} is of your own model. Use load_model(directory, model=...).")
    with read_archive(path, KIND, FORMAT_VERSION) as (header, stored):
        check_arrays(stored)
        arrays = {key: array.copy() for key, array in stored.items()}
        plan, classes = _read_plan(header, arrays), np.array(header["classes"])
        probe_matrix = arrays.get("backbone/head")
        feature_count = len(arrays["feature_mean"]) - (0 if probe_matrix is None else len(classes))
        extractor = None
        if config := plan.settings.pretrained:
            backbone = Backbone.from_json(header["backbone"], arrays["backbone/program"])
            extractor = FeatureExtractor(backbone, config).without_columns()
            projection = arrays.get("backbone/projection", extractor.projection)
            extractor = replace(extractor, projection=projection)
        if plan.model == PROBE_MODEL and extractor and probe_matrix is not None:
            weights: GraphModel | ProbeWeights = ProbeWeights(extractor, probe_matrix)
        else:
            from vgcn.nn.graph_model import GraphModel
            from vgcn.prediction.network_file import read_network

            prefix = "network/" if probe_matrix is None else "network/inner."
            encoder, plan = read_network(
                plan, _select_group(arrays, prefix), feature_count, len(classes), custom_model
            )
            encoder_weight = float(arrays.get("network/trust", 1))
            weights = GraphModel(encoder, extractor, probe_matrix, encoder_weight).eval()
        legend, ground = header.get("legend"), _select_group(arrays, "ground/")
        trained = TrainedModel(
            plan=plan,
            weights=weights,
            classes=classes,
            feature_mean=arrays["feature_mean"][:feature_count],
            probe_mean=arrays["feature_mean"][feature_count:],
            history=header["history"],
            temperature=float(header["temperature"]),
            training_identities=arrays.get("seen"),
            training_hashes=arrays.get("hashes"),
            training_ground=TrainingGround(**ground) if ground else None,
            legend=legend and _read_legend(legend),
            ood_detector=_read_detector(
                RegionOODDetector if legend else OODDetector, arrays, "familiarity/"
            ),
            embedding_ood_detector=_read_detector(EmbeddingOODDetector, arrays, "content/"),
        )
        if plan.first_pass:
            first_detector = _read_detector(EmbeddingOODDetector, arrays, "first_content/")
            if not first_detector:
                raise KeyError("first_content")
            matrix = arrays["backbone/first_head"]
            trained.first_pass = FirstPass(matrix, plan.first_pass.min_confidence, first_detector)
        if trained.ood_detector and (detector := trained.embedding_ood_detector):
            # Older files store True here, whatever the images were.
            detector.requires_colour = trained.ood_detector.requires_colour
        check_consistency(trained)
        return trained, header["options"]


def _write_legend(legend: Legend) -> dict[str, Any]:
    stored = dict(zip(LEGEND_KEYS, legend, strict=False))
    return stored | {INSTANCES_KEY: True} if legend.has_instances else stored


def _read_legend(stored: dict[str, Any]) -> Legend:
    fields = (convert_lists_to_tuples(stored.get(key, ())) for key in LEGEND_KEYS)
    return Legend._make([*fields, stored.get(INSTANCES_KEY) is True])


def _read_plan(header: dict[str, Any], arrays: Arrays) -> Plan:
    """Return the stored plan. For formats 1 to 5, derive it from the rest of the file."""
    settings = header["settings"] | header.get("input", {})
    if "input" not in header:  # Formats 1 and 2.
        settings["pixel_format"] |= {"pixel_size": header.get("mpp"), "peaks": DEFAULT_PEAKS}
    if config := settings.get("pretrained"):  # Formats 4 and 5 describe the projected columns.
        settings["pretrained"] = config | {"columns": config["width"], "digest": "", "evidence": 0}
    model, is_segmenter = header["model"], "legend" in header
    if is_segmenter and model == get_model_family(UNET_MODEL):
        model = UNET_MODEL
    elif "backbone/head" in arrays and not _select_group(arrays, "network/inner."):
        model = PROBE_MODEL
    derived = {
        "task": SEGMENTATION if is_segmenter else CLASSIFICATION,
        "model": model,
        "projection_width": arrays.get("backbone/projection", np.empty((0, 0))).shape[1],
    }
    shared = {key: header[key] for key in HEADER_PLAN_KEYS} | {"settings": settings}
    return Plan.from_json(header.get("plan", derived) | shared)


def _read_detector[T: OODDetector](cls: type[T], arrays: Arrays, prefix: str) -> T | None:
    fields: dict[str, Any] = _select_group(arrays, prefix)
    return cls(*(fields[key][()] for key in DETECTOR_KEYS)) if fields else None


def _select_group(arrays: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
