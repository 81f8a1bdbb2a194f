"""`fit_plan`, the only way in which a model is trained."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vgcn._progress import open_progress_bar
from vgcn.backbones.extractor import FeatureExtractor, apply_affine
from vgcn.datasets.image_hashes import compute_hashes
from vgcn.datasets.samples import TRAIN, VAL
from vgcn.features.blocks import POSITION
from vgcn.graphs.backbone_features import convert_backbone_columns
from vgcn.graphs.graphset import GraphSet
from vgcn.io.scaling import DEFAULT_PEAKS
from vgcn.io.sizes import SCALE_TOLERANCE
from vgcn.nn.graph_model import GraphModel
from vgcn.nn.hardware import fork_seeded_rng
from vgcn.nn.inference import infer_graphs
from vgcn.nn.kernels import memory
from vgcn.nn.models.mil import TopKMILNetwork
from vgcn.nn.models.network import Network
from vgcn.nn.registry import Solver
from vgcn.prediction.first_pass import FirstPass, FirstPassDetector
from vgcn.prediction.ood_detection import EmbeddingOODDetector, OODDetector, RegionOODDetector
from vgcn.prediction.trained_model import EpochLog, TrainedModel
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import SPECTRAL_MODEL
from vgcn.settings.plan import CLASSIFICATION, SEGMENTATION, Plan
from vgcn.settings.training import Recipe
from vgcn.training.annotated_images import AnnotatedImages
from vgcn.training.backbone_windows import (
    build_window_graphs,
    cut_object_windows,
    read_whole_image,
    select_indexed_graphs,
)
from vgcn.training.calibration import fit_ensemble_weights, fit_temperature
from vgcn.training.checkpoint import FINE_TUNING_STAGE, Checkpoint
from vgcn.training.crop_sampler import CropSampler
from vgcn.training.data import TrainingData
from vgcn.training.exemplars import find_exemplars
from vgcn.training.fine_tuning import (
    JointClassifier,
    JointNetwork,
    JointSegmenter,
    make_fine_tuning_recipe,
)
from vgcn.training.graph_sampler import GraphSampler
from vgcn.training.instance_images import InstanceImages
from vgcn.training.instance_sampler import InstanceSampler
from vgcn.training.kernel_ridge import KernelRidgeSolver
from vgcn.training.linear_probe import fit_linear_probe
from vgcn.training.mil_sampler import MILSampler
from vgcn.training.object_windows import ObjectWindow
from vgcn.training.request import TrainingRequest
from vgcn.training.sampler import Sampler
from vgcn.training.trainer import Trainer

# On the out-of-distribution threshold of a linear probe alone, which minds odd colours and
# textures less than a graph network does.
PROBE_THRESHOLD_FACTOR = 2
MAX_WARMUP_STEPS = 200  # Of a graph network on frozen features, before fine-tuning.


def fit_plan(plan: Plan, data: TrainingData, checkpoint_path: Path | None = None) -> TrainedModel:
    """Build the plan's graphs, solve for its weights, and calibrate the result.

    Args:
        checkpoint_path: A file to save to after each epoch, and to resume from if it exists.
    """
    data = data.with_plan(plan) if isinstance(data, InstanceImages) else data
    request, legend = data.request, data.legend
    extractor = data.make_extractor(plan.settings, plan.projection_width)
    if extractor and plan.fine_tuning:
        extractor = _fine_tune_backbone(extractor, plan, data, checkpoint_path)
    is_spectral = plan.model == SPECTRAL_MODEL
    graphs = (
        data.pixel_graphs
        if is_spectral
        else data.build_graphs(plan.settings, extractor, plan.zooms)
    )
    graphs = graphs if plan.uses_validation else graphs.merge_validation_into_training()
    is_training = graphs.in_split(TRAIN)
    is_used = is_training | graphs.in_split(VAL)

    encoder, history, solver = None, [], request.get_model_spec(plan.model).solver
    with fork_seeded_rng(request.seed, request.hardware.device), memory.trim_pool_on_exit():
        if solver is Solver.GRADIENT_DESCENT:
            encoder = initialize_network(plan, graphs, request)
            sampler = _make_sampler(encoder, plan, graphs, data)
            checkpoint = (
                Checkpoint(checkpoint_path, plan, request, graphs, encoder)
                if checkpoint_path
                else None
            )
            history = _train_network(encoder, sampler, request, checkpoint)
        elif solver is Solver.KERNEL_RIDGE:
            nodes = data.build_spectral_graphs() if is_spectral else graphs.select(is_training)
            ridge = KernelRidgeSolver(nodes, plan, request.seed)
            encoder, plan = ridge.solve(), replace(plan, architecture=ridge.architecture)

        if extractor and plan.fine_tuning:
            plan = replace(plan, settings=replace(plan.settings, pretrained=extractor.config))
        trained = TrainedModel(
            plan=replace(plan, settings=describe_inputs(plan.settings, graphs, request)),
            weights=GraphModel(encoder, extractor).to(request.hardware.device).eval(),
            classes=np.array(legend.classes) if legend else graphs.class_indices()[0],
            feature_mean=graphs.estimate_feature_means(np.flatnonzero(is_training), request.seed),
            history=history,
            training_identities=np.unique(graphs.identities[is_used]),
            legend=legend,
        )
        if len(records := graphs.arrays.records):
            trained.training_hashes = compute_hashes(records["thumbnail"][is_used])
        if plan.task == CLASSIFICATION:
            _calibrate_classifier(trained, graphs, request)
    _fit_ood_detectors(trained, graphs, np.flatnonzero(is_used), request.seed)
    if extractor and plan.first_pass and data.can_rebuild:
        trained.first_pass = _fit_first_pass(plan, data, extractor, graphs)
    return trained


def initialize_network(plan: Plan, graphs: GraphSet, request: TrainingRequest) -> Network:
    """Return the plan's untrained network on its device, adapted to the training features."""
    make_network = request.get_model_spec(plan.model).make_network
    assert make_network is not None
    classes = graphs.node_classes if plan.task == SEGMENTATION else graphs.class_indices()[0]
    network = make_network(graphs.num_features, np.asarray(classes).size, **plan.architecture)
    indices = np.flatnonzero(graphs.in_split(TRAIN))
    if plan.uses_position:
        network.adapt_to(graphs, indices, request.seed)
    else:  # Whitening makes a network ignore a feature that seems never to vary.
        x = graphs.arrays.x[graphs.sample_nodes(indices, request.seed)]
        x[:, graphs.layout.get_columns(POSITION)] = 0
        network.adapt(torch.from_numpy(x))
    return network.to(request.hardware.device)


def _make_sampler(
    network: nn.Module,
    plan: Plan,
    graphs: GraphSet,
    data: TrainingData,
    object_windows: list[ObjectWindow] | None = None,
) -> Sampler:
    request, seed = data.request, data.request.seed
    if isinstance(data, InstanceImages):
        windows = object_windows or data.list_windows(plan, graphs)
        sampler: Sampler = InstanceSampler(
            windows, graphs, plan, seed, request.threads, request.hardware.device
        )
    elif plan.task == SEGMENTATION:
        sampler = CropSampler(graphs, plan, seed, request.threads, request.hardware.device)
    elif isinstance(network, TopKMILNetwork):
        sampler = MILSampler(graphs, plan, seed, device=request.hardware.device)
        for label, rows in (find_exemplars(graphs, seed) if plan.uses_exemplars else {}).items():
            network.initialize_from_exemplars(label, *rows)
    else:
        sampler = GraphSampler(
            graphs, plan, seed, data.images, request.threads, request.hardware.device
        )
    return sampler


def _train_network(
    network: nn.Module,
    sampler: Sampler,
    request: TrainingRequest,
    checkpoint: Checkpoint | None = None,
    title: str = "Training",
) -> list[EpochLog]:
    with open_progress_bar(title, request.verbose) as progress:
        return Trainer(network, sampler, request.hardware, checkpoint).run(progress)


def _fine_tune_backbone(
    extractor: FeatureExtractor, plan: Plan, data: TrainingData, checkpoint_path: Path | None
) -> FeatureExtractor:
    """Train the backbone with a probe or a graph network, which first learns its frozen features.

    The gradients of an untrained network would distort the pretrained features.
    """
    request, tuning = data.request, plan.fine_tuning
    assert tuning is not None

    def make_sampler(
        network: nn.Module, graphs: GraphSet, recipe: Recipe, step_count: int
    ) -> Sampler:
        sampler = _make_sampler(network, replace(plan, recipe=recipe), graphs, data, object_windows)
        sampler.recipe = replace(recipe, epochs=max(round(step_count / sampler.step_count), 1))
        sampler.norm_step_count = 1  # The network is discarded, and so are its statistics.
        return sampler

    recipe, object_windows = make_fine_tuning_recipe(plan), None
    with fork_seeded_rng(request.seed, request.hardware.device), memory.trim_pool_on_exit():
        if isinstance(data, AnnotatedImages | InstanceImages):
            sample = convert_backbone_columns(data.sample_raw_graphs(plan.settings), extractor)
            if isinstance(data, InstanceImages):
                object_windows = data.list_windows(plan, sample, data.sample_indices)
            encoder = initialize_network(plan, sample, request)
            step_count = min(tuning.step_count // 2, MAX_WARMUP_STEPS)
            warmup_recipe = replace(recipe, batch_size=plan.recipe.batch_size)
            sampler = make_sampler(encoder, sample, warmup_recipe, step_count)
            _train_network(encoder, sampler, request, title="Warming up")
            if isinstance(data, InstanceImages):
                object_windows, graphs, windows = cut_object_windows(
                    data.list_windows(plan, data.graphs), data.graphs, extractor
                )
            else:
                graphs, windows = build_window_graphs(data, extractor)
            network: JointNetwork = JointSegmenter(extractor, encoder, windows, plan, request)
        else:
            graphs = data.build_graphs(plan.settings, extractor)
            graphs = graphs if plan.uses_validation else graphs.merge_validation_into_training()
            read_image = partial(read_whole_image, data, plan.settings, extractor)
            network = JointClassifier(
                extractor, _fit_probe(graphs, plan), read_image, plan, request
            )
            graphs = select_indexed_graphs(
                graphs, tuning.step_count * tuning.batch_size, request.seed
            )
        sampler = make_sampler(
            network.to(request.hardware.device), graphs, recipe, tuning.step_count
        )
        checkpoint = (
            Checkpoint(checkpoint_path, plan, request, graphs, network, FINE_TUNING_STAGE)
            if checkpoint_path
            else None
        )
        _train_network(network, sampler, request, checkpoint, "Fine-tuning")
    return network.export_extractor()


def _fit_probe(graphs: GraphSet, plan: Plan) -> np.ndarray:
    """Return the calibrated linear probe on the embeddings of the training split."""
    train, (classes, y) = np.flatnonzero(graphs.in_split(TRAIN)), graphs.class_indices()
    probe = fit_linear_probe(
        graphs.arrays.embeddings[train],
        y[train],
        graphs.split_group_ids[train],
        len(classes),
        is_embedding=True,
        sample_weight=1.0 if graphs.weights is None else graphs.weights[train],
    )
    probe /= plan.probe_temperature
    return probe


def _fit_first_pass(
    plan: Plan, data: TrainingData, extractor: FeatureExtractor, graphs: GraphSet
) -> FirstPass:
    """Fit a probe and a detector to the training split of ``graphs`` at half the resolution."""
    assert plan.first_pass is not None
    train, embeddings = np.flatnonzero(graphs.in_split(TRAIN)), graphs.arrays.embeddings.copy()
    embeddings[train] = data.embed_whole_images(plan.settings, extractor, train, is_halved=True)
    graphs = replace(graphs, arrays=graphs.arrays._replace(embeddings=embeddings))
    return FirstPass(
        _fit_probe(graphs, replace(plan, probe_temperature=plan.first_pass.temperature)),
        plan.first_pass.min_confidence,
        FirstPassDetector.fit(graphs, train, data.request.seed),
    )


def _calibrate_classifier(
    trained: TrainedModel, graphs: GraphSet, request: TrainingRequest
) -> None:
    """Fit the temperature to the validation split. With a backbone, also add the linear probe."""
    train, validation = (np.flatnonzero(graphs.in_split(split)) for split in (TRAIN, VAL))
    y, encoder, extractor = graphs.class_indices()[1], trained.model.encoder, trained.extractor
    logits = np.zeros((0, len(trained.classes)))
    if encoder and len(validation) and (trained.plan.recipe.calibrate or extractor):
        logits = (
            infer_graphs(trained.compute_logits, graphs, request.hardware, validation)
            .double()
            .numpy()
        )
        trained.temperature = fit_temperature(logits, y[validation])
    if not extractor:
        return
    embeddings, weights = graphs.arrays.embeddings, np.ones(2)
    probe = _fit_probe(graphs, trained.plan)
    if encoder:
        both = np.stack([logits / trained.temperature, apply_affine(embeddings[validation], probe)])
        weights = fit_ensemble_weights(both, y[validation])
    probe *= weights[1]
    model = GraphModel(encoder, extractor, probe, weights[0] / trained.temperature)
    trained.weights, trained.temperature = model.to(request.hardware.device).eval(), 1.0
    trained.probe_mean = apply_affine(embeddings[train], probe).mean(axis=0)


def _fit_ood_detectors(
    trained: TrainedModel, graphs: GraphSet, indices: np.ndarray, seed: int
) -> None:
    if trained.plan.task == SEGMENTATION:
        trained.ood_detector = RegionOODDetector.fit(graphs, indices, seed)
        return
    if trained.needs_regions:
        trained.ood_detector = OODDetector.fit(graphs, indices, seed)
        trained.ood_detector.threshold *= 1 if trained.model.encoder else PROBE_THRESHOLD_FACTOR
    if trained.extractor:
        trained.embedding_ood_detector = EmbeddingOODDetector.fit(graphs, indices, seed)


def describe_inputs(
    settings: GraphSettings, graphs: GraphSet, request: TrainingRequest
) -> GraphSettings:
    """Return ``settings`` with the sizes and brightness of the images in its pixel format."""
    assert settings.pixel_format is not None
    shapes, records = graphs.arrays.sizes[:, 2:], graphs.arrays.records
    # Sizes say nothing of the labels, and the test images must be read as they were here.
    areas, pixel_sizes = shapes.prod(axis=1), records["pixel_size"]
    has_one_scale = (
        len(records) and pixel_sizes.max() <= (1 + 3 * SCALE_TOLERANCE) * pixel_sizes.min()
    )
    is_used = graphs.in_split(TRAIN) | graphs.in_split(VAL)
    peaks = records["peak"][is_used[: len(records)] & (records["peak"] > 0)]
    pixel_format = settings.pixel_format._replace(
        tile_shape=tuple(shapes[areas.argsort(kind="stable")[len(areas) // 2]].tolist()),
        area_range=(int(areas.min()), int(areas.max())),
        pixel_size=(float(np.median(pixel_sizes)) or None) if has_one_scale else None,
        peak_quantiles=tuple(np.quantile(peaks, (0, 0.05, 0.95)).tolist())
        if len(peaks)
        else DEFAULT_PEAKS,
        needs_mask=request.read_options.mask is not None,
    )
    if request.task == SEGMENTATION:  # A segmenter takes images of any size as they are.
        pixel_format = pixel_format._replace(tile_shape=None, area_range=None)
    # A ready set of graphs may not have known its pixel size.
    return settings.changed(
        pixel_format=pixel_format, mpp=request.graph_options.get("mpp", settings.mpp)
    )
