from dataclasses import replace

import pytest

from tests.interactive.test_segmenter import make_case
from vgcn import InteractiveSegmenter
from vgcn.interactive.kernel_cache import KernelCache
from vgcn.interactive.model import MAX_LANDMARKS, StrokeModel


@pytest.mark.parametrize("is_informative", [True, False])
def test_backbone_is_dropped_only_if_it_harms_held_out_strokes(is_informative):
    with InteractiveSegmenter([make_case()[0]]) as editor:
        for index in range(8):
            x, y = 5 + 85 * (index % 2), 6 + 11 * index
            editor.add_stroke([(x, y), (x + 22, y)], "ab"[index % 2])
        snapshot = (engine := editor._get_engine()).take_snapshot(wait=True)

    def add_backbone(nodes):
        x, y = nodes.pos.T
        feature = x > 60 if is_informative else y // 22  # The same for a stroke of each class.
        return nodes._replace(backbone=feature.float()[:, None])

    ((key, labels),) = snapshot.labels.items()
    sample = replace(labels.sample, nodes=add_backbone(labels.sample.nodes))
    labels = labels._replace(nodes=add_backbone(labels.nodes), sample=sample)
    source, cache = engine.source, KernelCache(MAX_LANDMARKS)
    model = StrokeModel(
        {key: labels}, snapshot.drawing[1], source.layout, source.contrast, True, cache
    )
    assert (model.network.subspace_weights[-1] > 0) == is_informative
