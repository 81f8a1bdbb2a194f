import numpy as np
import pytest
import tifffile
from PIL import Image
from torch_geometric.loader import DataLoader

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.graphs import set_builder
from vgcn.graphs.storage import FORMAT_VERSION
from vgcn.io import source
from vgcn.storage.archive import read_archive, write_archive


def make_mask(height, width):
    """Return a mask with class 0 on the left, 1 on the right, and an unlabelled lower half."""
    mask = np.zeros((height, width), np.int16)
    mask[:, width // 3 :], mask[height // 2 :] = 1, -1
    return mask


def compute_expected_fractions(labels, mask):
    regions = [mask[labels == region] for region in range(labels.max() + 1)]
    return np.array([[(pixels == 0).mean(), (pixels == 1).mean()] for pixels in regions])


SHAPES = (24, 30), (24, 30), (40, 20)
IMAGES = [make_blob_image(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]
MASKS = [make_mask(*shape) for shape in SHAPES]


@pytest.fixture(scope="module")
def graphs():
    return vgcn.images_to_graphs(IMAGES, list("aba"), 12, annotations=MASKS, keep_labels=True)


def test_class_fractions_survive_indexing_and_save_load(graphs, tmp_path):
    graphs[[2, 0]].save(tmp_path / "a.safetensors")
    loaded = vgcn.load_graphs(tmp_path / "a.safetensors")
    assert (loaded.node_classes, loaded.classes) == ([0, 1], ["a", "b"])
    for graph, mask in zip([*graphs, *loaded], [*MASKS, MASKS[2], MASKS[0]], strict=True):
        np.testing.assert_allclose(
            graph.shares, compute_expected_fractions(graph.labels, mask), atol=1e-6
        )
    unannotated = vgcn.images_to_graphs(IMAGES, n_segments=12)
    np.testing.assert_array_equal(graphs.arrays.x, unannotated.arrays.x)
    assert (unannotated.node_classes, unannotated[0].shares) == (None, None)


def test_to_pyg_sets_node_labels(graphs):
    dataset = graphs.to_pyg()
    (batch,) = DataLoader(dataset, batch_size=3)
    fractions = np.vstack(
        [
            compute_expected_fractions(graph.labels, mask)
            for graph, mask in zip(graphs, MASKS, strict=True)
        ]
    )
    assert batch.y.tolist() == [-1 if a + b == 0 else int(b > a) for a, b in fractions]
    assert set(batch.y.tolist()) == {-1, 0, 1}
    assert (batch.shares.shape, batch.graph_y.tolist()) == ((36, 2), [0, 1, 0])
    assert dataset.num_classes == 2


def test_slide_annotations_are_rasterized_in_strips(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_IN_MEMORY_PIXELS", 2**12)
    monkeypatch.setattr(set_builder, "MAX_RASTERIZED_PIXELS", 2**12)
    tifffile.imwrite(path := tmp_path / "a.tif", make_blob_image(300, 160), tile=(64, 64))
    mask = make_mask(300, 160)
    (graph,) = vgcn.images_to_graphs([path], annotations=[mask], keep_labels=True)
    np.testing.assert_allclose(
        graph.shares, compute_expected_fractions(graph.labels, mask), atol=1e-6
    )


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda arrays, _: arrays["shares"].fill(0.6),
        lambda arrays, _: arrays["shares"][-1].fill(-0.1),
        lambda arrays, _: arrays["shares"][0].fill(np.nan),
        lambda arrays, _: arrays.update(shares=arrays["shares"][1:]),
        lambda arrays, _: arrays.pop("shares"),
        lambda _, header: header.pop("node_classes"),
        lambda _, header: header["node_classes"].append(2),
    ],
)
def test_invalid_class_fractions_are_rejected(graphs, tmp_path, corrupt):
    graphs.save(path := tmp_path / "a.safetensors")
    with read_archive(path, "graph set", FORMAT_VERSION) as (header, stored):
        arrays = {name: array.copy() for name, array in stored.items()}
    corrupt(arrays, header)
    write_archive(tmp_path / "b.safetensors", "graph set", FORMAT_VERSION, header, arrays)
    with pytest.raises(ValueError, match=r"damaged.*shares"):
        vgcn.load_graphs(tmp_path / "b.safetensors")


def test_cli_labels_nodes_from_masks(tmp_path, vgcn_cli):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
    for i, (image, mask) in enumerate(zip(IMAGES, MASKS, strict=True)):
        Image.fromarray(image).save(tmp_path / "images" / f"{i}.png")
        Image.fromarray(np.uint8(mask % 3)).save(tmp_path / "masks" / f"{i}.png")
    output = tmp_path / "a.safetensors"
    command = "graph", tmp_path / "images", "--annotations", tmp_path / "masks"
    assert vgcn_cli(*command, "--ignore", 2, "--keep-labels", "-o", output)[0] == 0
    for graph, mask in zip(vgcn.load_graphs(output), MASKS, strict=True):
        np.testing.assert_allclose(
            graph.shares, compute_expected_fractions(graph.labels, mask), atol=1e-6
        )
    for name in ("shards", "{name}.png"):
        assert ".safetensors file" in vgcn_cli(*command, "-o", tmp_path / name)[0]
    assert "--annotations" in vgcn_cli(*command[:2], "--ignore", 2, "-o", output, "--overwrite")[0]
