"""The padded training step, run on the CPU and compared with the fused kernels."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.nn.trainers import (
    PADDED_MODELS,
    PLAIN_GEO,
    assert_results_close,
    disable_dropout,
    make_graphs,
    make_trainer,
    run_first_steps,
)
from vgcn.augmentation.random_transforms import Augmentation, augment_padded
from vgcn.nn import Geo, collate, packing
from vgcn.nn.layers.batch_norm import BatchNorm
from vgcn.nn.pyramid import GraphLevel
from vgcn.nn.registry import MODELS, Solver
from vgcn.settings.models import DEFAULT_MODEL, INSTANCE_MODEL, UNET_MODEL
from vgcn.settings.training import Recipe
from vgcn.training import acceleration, padded_step
from vgcn.training.padded_step import PaddedStepRunner
from vgcn.training.step import split_batch

MAX_SHAPE_COUNT = 8


def make_padded_trainer(name, **options):
    trainer = disable_dropout(make_trainer(name, **options))
    trainer.runner = PaddedStepRunner(
        trainer.network, trainer.sampler, trainer.optimisers, trainer.hardware
    )
    return trainer


def test_only_host_dependent_networks_are_unpadded():
    trained = {name for name, spec in MODELS.items() if spec.solver is Solver.GRADIENT_DESCENT}
    assert trained - set(PADDED_MODELS) == {"togl", "vgcn-attend", "sgcn-grid"}
    assert MODELS["sgcn-grid"].make_network is MODELS["sgcn"].make_network


@pytest.mark.parametrize("headroom", [0.0, 1.0])
@pytest.mark.parametrize("name", PADDED_MODELS)
def test_padding_changes_no_loss_gradient_or_statistic(name, headroom, monkeypatch):
    monkeypatch.setattr(packing, "INITIAL_HEADROOM", headroom)
    monkeypatch.setattr(padded_step, "UPLOAD_CHUNK_NODES", 500)
    options = {"shift": 0.0, "resegment": 0.0}
    expected = run_first_steps(disable_dropout(make_trainer(name, **options)), 1)
    trainer = make_padded_trainer(name, **options)
    assert_results_close(run_first_steps(trainer, 1), expected, 1e-3)
    assert (trainer.runner.resident_graphs is None) == (
        name in (UNET_MODEL, INSTANCE_MODEL, "sgcn")
    )


def test_resegmented_and_resident_batches_train_like_unpadded_ones():
    options = {"shift": 0.0, "resegment": 0.5, "epochs": 1}
    trainers = make_padded_trainer(DEFAULT_MODEL, **options), make_trainer(DEFAULT_MODEL, **options)
    (actual,), (expected,) = (trainer.run(lambda *_: None) for trainer in trainers)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert_results_close(*(trainer.network.state_dict() for trainer in trainers), 0.02)


@given(st.integers(1, 9), st.integers(0, 5), st.sampled_from([0.1, None]))
def test_masked_batch_norm_matches_pytorch(row_count, padding_count, momentum):
    x = torch.randn(row_count + padding_count, 3, generator=torch.manual_seed(0)).double()
    norm, reference = BatchNorm(3).double(), torch.nn.BatchNorm1d(3).double().train(row_count > 1)
    norm.momentum = reference.momentum = momentum
    actual = norm(x.requires_grad_(), mask=torch.arange(len(x)) < row_count)[:row_count]
    expected = reference(x[:row_count])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.exp().sum(), x) for y in (actual, expected)))
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


@pytest.mark.parametrize("seed", range(3))
def test_padded_augmentation_matches_host_augmentation(seed):
    graphs, indices = make_graphs(DEFAULT_MODEL)[1], np.arange(20)
    augmentation = Augmentation.sample_parameters(
        len(indices),
        graphs.settings,
        Recipe(colour=0.2 * (seed != 1), blur=0.8),
        list(range(8)) if seed != 2 else [0],
        np.random.default_rng(seed),
        max_shift=0.1,
    )
    batch = collate(graphs, indices)
    pack = packing.upload_packs([packing.pack_graphs(batch, Geo(1, 2))], torch.device("cpu"))
    table, shape = packing.build_gather_table(pack.offsets, indices, packing.ShapeBuckets())
    x, levels = packing.gather_padded(pack.arrays, torch.from_numpy(table), shape)
    transforms = {
        name: torch.from_numpy(np.resize(rows, (shape.graph_count, rows.shape[1])))
        for name, rows in augmentation.compose_transforms(graphs.layout).items()
    }
    x = augment_padded(x, levels, transforms)
    augmentation.transform_batch(batch, graphs.layout)
    np.testing.assert_allclose(x[levels[0].node_mask], batch.x, atol=1e-6)
    np.testing.assert_allclose(
        levels[0].displacements[levels[0].edge_mask],
        GraphLevel.from_batch(batch).displacements[batch.topology.targets.argsort(kind="stable")],
        atol=1e-5,
    )
    for fine, coarse in pairwise(levels):  # A parent stays at its centroid.
        members = fine.pooled[1]
        centroids = members.apply(fine.pos) / members.apply(torch.ones_like(fine.pos))
        torch.testing.assert_close(centroids[coarse.node_mask], coarse.pos[coarse.node_mask])


@pytest.mark.parametrize("name", PADDED_MODELS)
def test_step_compiles_as_one_graph(name, monkeypatch, caplog):
    traced_graphs = []

    def record_graph(graph, example_inputs, **options):  # Generating code would prove no more.
        traced_graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    trainer = make_padded_trainer(name, symmetries=range(8), resegment=0.0)
    monkeypatch.setattr(packing, "INITIAL_HEADROOM", 0.5)
    trainer.runner.accelerator.compiles = True
    run_first_steps(trainer, 3)
    assert trainer.runner.accelerator.compiles, caplog.text
    assert len(traced_graphs) == 1


@pytest.mark.parametrize("name", [DEFAULT_MODEL, UNET_MODEL, INSTANCE_MODEL, "vgcn-gat"])
def test_default_run_needs_few_shapes(name):
    trainer = make_padded_trainer(name)
    runner, epochs = trainer.runner, range(min(trainer.recipe.epochs, 12))
    shapes = {staged.shape for epoch in epochs for staged in runner._iter_staged_batches(epoch)}
    assert 1 <= len(shapes) <= MAX_SHAPE_COUNT


@given(st.lists(st.lists(st.integers(1000, 8000), min_size=4, max_size=4), min_size=1))
def test_shapes_fit_their_batches_and_stay_few(batches):
    buckets = packing.ShapeBuckets()
    for row_counts in map(np.array, batches):
        shape = buckets.select_shape(12, row_counts)
        assert shape.graph_count > 12
        assert (shape.row_counts >= row_counts + packing.MIN_PADDING_ROWS).all()
    assert len(buckets.shapes) <= MAX_SHAPE_COUNT


def compile_with_error(compute_loss):
    raise RuntimeError("No C compiler was found. Details follow.")


def compile_with_wrong_gradients(compute_loss):
    def compute_wrong_loss(*arguments):
        loss, sums = compute_loss(*arguments)
        return -loss, sums

    return compute_wrong_loss


@pytest.mark.parametrize(
    ("compile_loss", "reason"),
    [
        (compile_with_error, "No C compiler was found"),
        (compile_with_wrong_gradients, "the gradients have a relative error of 2"),
    ],
)
def test_failed_compilation_warns_and_changes_no_result(compile_loss, reason, monkeypatch, caplog):
    monkeypatch.setattr(acceleration, "compile_loss", compile_loss)
    expected = run_first_steps(make_padded_trainer(DEFAULT_MODEL, resegment=0.0), 4)
    trainer = make_padded_trainer(DEFAULT_MODEL, resegment=0.0)
    trainer.runner.accelerator.compiles = True
    caplog.clear()
    assert_results_close(run_first_steps(trainer, 4), expected, 1e-5)
    assert caplog.messages == [
        f"Training continues more slowly without torch.compile, which failed ({reason})."
    ]


def limit_node_count(network, max_node_count):
    def check_batch(_, inputs):
        if len(inputs[0].x) > max_node_count:
            raise torch.OutOfMemoryError

    network.register_forward_pre_hook(check_batch)


def test_out_of_memory_accumulates_the_same_gradients_over_parts(caplog):
    expected = run_first_steps(make_trainer("hgnn"), 1)  # It has no batch norm.
    trainer = make_padded_trainer("hgnn")
    limit_node_count(trainer.network, 200)
    assert_results_close(run_first_steps(trainer, 1), expected, 1e-4)
    assert caplog.messages[-1].endswith("each batch in 4 parts.")


@pytest.mark.parametrize(("name", "max_node_count"), [(PLAIN_GEO, 300), (UNET_MODEL, 1500)])
def test_run_completes_after_out_of_memory(name, max_node_count):
    trainer = make_padded_trainer(name, epochs=1)
    trainer.sampler.step_count = trainer.sampler.norm_step_count = 6
    limit_node_count(trainer.network, max_node_count)
    assert len(trainer.run(lambda *_: None)) == 1
    assert trainer.runner.part_count > 1


def test_graph_that_exceeds_memory_raises():
    trainer = make_padded_trainer("vgcn-gat")
    limit_node_count(trainer.network, 10)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.run_steps(0)


def test_split_batch_equals_collating_the_parts():
    graphs, indices = make_graphs("wavemesh")[1], np.array([7, 3, 9, 0, 4])
    for part, part_indices, _ in split_batch(collate(graphs, indices), indices, 2):
        expected = collate(graphs, part_indices)
        np.testing.assert_equal(vars(part.topology), vars(expected.topology))
        np.testing.assert_equal(
            (part.x.numpy(), part.pos, part.extents, part.edge_attr()),
            (expected.x.numpy(), expected.pos, expected.extents, expected.edge_attr()),
        )
