"""The current model as a fitted `VGCNSegmenter`."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import shapely
from sklearn.base import clone

from vgcn.datasets.image_hashes import compute_hashes
from vgcn.graphs.arrays import NO_LABELS, GraphArrays
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ProgressCallback
from vgcn.interactive.engine import Engine, Snapshot, count_drawn_classes
from vgcn.interactive.map_export import make_legend
from vgcn.interactive.model import StrokeModel
from vgcn.interactive.tile_source import TileSource
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import ImageInfo
from vgcn.nn.graph_model import GraphModel
from vgcn.nn.models.corrected import CorrectedNetwork
from vgcn.nn.models.network import Network
from vgcn.prediction.ood_detection import RegionOODDetector
from vgcn.prediction.trained_model import TrainedModel
from vgcn.prediction.training_ground import TrainingGround
from vgcn.segmenter import VGCNSegmenter
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import CORRECTED_MODEL, KERNEL_MODEL
from vgcn.settings.plan import SEGMENTATION, Plan
from vgcn.settings.training import Recipe
from vgcn.training.annotated_images import make_record

REASON = "It was fitted to the strokes of an interactive session."
OUTLINE_MARGIN = 0.5  # In pixels. A simplified outline then still contains every drawn pixel.


def export_segmenter(engine: Engine, progress: ProgressCallback | None) -> VGCNSegmenter:
    snapshot, source = engine.take_snapshot(wait=True, progress=progress), engine.source
    model, prior = engine.get_model(snapshot, snapshot.has_backbone), source.prior
    estimator = clone(source.estimator)
    if prior and not model.network:
        plan = replace(prior.plan, settings=source.settings, uses_cells=True)
        estimator.trained_ = replace(
            prior, plan=plan, weights=GraphModel(deepcopy(prior.model.encoder), prior.extractor)
        )
        return estimator
    if not model.network or (not prior and count_drawn_classes(snapshot) < 2):
        raise ValueError("A model needs strokes of two classes or more, on valid pixels.")
    extractor = source.extractor if model.uses_backbone else None
    settings = source.get_settings(model.uses_backbone)
    plan = Plan(
        task=SEGMENTATION,
        model=KERNEL_MODEL,
        settings=settings,
        recipe=Recipe(smooth=True),
        architecture=model.architecture,
        projection_width=extractor.output_config.column_count if extractor else 0,
        uses_position=False,
        uses_cells=True,
        reasons={"model": REASON},
    )
    network: Network = deepcopy(model.network)  # A predictor may move it to another device.
    if prior:
        assert prior.model.encoder
        network = CorrectedNetwork(deepcopy(prior.model.encoder), deepcopy(model.network))
        prior_architecture = {
            "model": prior.plan.model,
            "class_count": len(prior.classes),
            "architecture": prior.plan.architecture,
        }
        architecture = {"prior": prior_architecture, "correction": model.architecture}
        plan = replace(plan, model=CORRECTED_MODEL, architecture=architecture)
    graphs = _make_sample_graph(
        model, extractor.apply_to_settings(settings) if extractor else settings
    )
    legend = make_legend(snapshot.drawing[1], prior)
    estimator.trained_ = TrainedModel(
        plan=plan,
        weights=GraphModel(network, extractor).eval(),
        classes=np.array(legend.classes),
        feature_mean=graphs.arrays.x.mean(axis=0),
        legend=legend,
        ood_detector=prior.ood_detector
        if prior
        else RegionOODDetector.fit(graphs, np.zeros(1, np.int64), 0),
    )
    _record_training_images(estimator.trained_, source, snapshot)
    return estimator


def _record_training_images(trained: TrainedModel, source: TileSource, snapshot: Snapshot) -> None:
    """Store where the strokes and the prior's labels lie, so that `evaluate` excludes them."""
    rows, identities = [], []
    for index in sorted({key.image_index for key in snapshot.labels}):
        image, strokes = source.get_loaded_image(index), snapshot.drawing[0][index].strokes
        outlines = shapely.get_parts([stroke.visible.buffer(OUTLINE_MARGIN) for stroke in strokes])
        (image_hash,) = compute_hashes(image.thumbnail[None])
        rows.append((image_hash, image.identity, image.geometry.info, outlines))
        record = make_record(image, choose_scaling(image.stats, source.settings, None))
        identities += record["identity"].tolist()
    if (prior := source.prior) and prior.training_identities is not None:
        identities += prior.training_identities.tolist()
    if prior and prior.training_hashes is not None:
        if ground := prior.training_ground:
            columns = ground.identities.tolist(), ground.list_infos(), ground.list_outlines()
            rows += zip(prior.training_hashes, *columns, strict=True)
        else:  # It was trained on graphs. Without an outline, all of an image counts as labelled.
            info, no_outlines = ImageInfo("", (1, 1)), np.empty(0, object)
            rows += [(image_hash, 0, info, no_outlines) for image_hash in prior.training_hashes]
    hashes, image_identities, infos, image_outlines = zip(*rows, strict=True)
    trained.training_identities = np.unique(np.array(identities, np.uint64))
    trained.training_hashes = np.stack(hashes)
    trained.training_ground = TrainingGround.from_outlines(image_identities, infos, image_outlines)


def _make_sample_graph(model: StrokeModel, settings: GraphSettings) -> GraphSet:
    """Return the sample of the labelled tiles' regions, as one graph without edges."""
    x = model.join_descriptors(model.sample)[:, : model.feature_count].contiguous().numpy()
    no_edges = np.empty((0, 2), np.int32), np.empty((0, 2), np.float32)
    sizes = np.array([[len(x), 0, 1, 1]], np.int64)
    return GraphSet(GraphArrays(x, model.sample.pos.numpy(), *no_edges, NO_LABELS, sizes), settings)
