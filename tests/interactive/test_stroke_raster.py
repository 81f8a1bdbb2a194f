import numpy as np
import pytest
import shapely

from vgcn.interactive.stroke_raster import rasterize_strokes
from vgcn.interactive.strokes import Stroke, make_brush_outline
from vgcn.tiling import Box


@pytest.mark.parametrize(
    ("box", "steps", "origin"),
    [
        (Box(0, 0, 60, 70), (1, 1), (0, 0)),
        (Box(4, 3, 15, 30), (2.5, 1.5), (7, 2)),
        (Box(90, 0, 95, 70), (1, 1), (0, 0)),
    ],
)
def test_pixel_belongs_to_the_last_stroke_that_contains_its_centre(box, steps, origin):
    rng = np.random.default_rng(0)
    outlines = [make_brush_outline(rng.uniform(-10, 80, (6, 2)), 5) for _ in range(3)]
    outlines.append(shapely.Point(30, 30).buffer(9.3).difference(shapely.box(29.2, 0, 31.7, 70)))
    assert shapely.get_num_interior_rings(outlines).any()
    y, x = np.meshgrid(*box.ranges, indexing="ij")
    centres = np.dstack([y, x]) * steps + np.divide(steps, 2) + origin
    expected, actual = np.full((2, *box.shape), -1)
    for index, outline in enumerate(outlines):
        expected[shapely.contains_xy(outline, centres[..., 1], centres[..., 0])] = index
    strokes = [Stroke("", None, outline, outline) for outline in outlines]
    rows, columns, indices = rasterize_strokes(strokes, box, np.array(steps), np.array(origin))
    actual[rows - box.top, columns - box.left] = indices
    np.testing.assert_array_equal(actual, expected)
    assert len(indices) == np.count_nonzero(expected >= 0)
