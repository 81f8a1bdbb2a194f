"""`InteractiveSegmenter` against its peers, under corrective strokes or at suggested locations."""

import argparse
import time
from functools import partial

import numpy as np

import vgcn
from benchmarks.common import print_header, print_row
from benchmarks.corrections import (
    list_classes,
    load_crops,
    rasterize_stroke,
    simulate_correction,
    simulate_first_strokes,
    simulate_stroke_at,
)
from benchmarks.forests import PixelForest
from benchmarks.pretrained import PatchLinearProbe
from benchmarks.segmentation_data import SCRIBBLE_WIDTH, compute_mean_iou, load_splits
from vgcn.settings.backbones import DEFAULT_BACKBONE

CROP_COUNT = 6
REPORTED_ROUNDS = (0, 5, 10, 20)


class Editor:
    def __init__(self, image, backbone="auto"):
        self.editor = vgcn.InteractiveSegmenter([image], backbone=backbone)
        self.editor.predict_window()
        self.editor.render_window()  # A view queues its backbone features.
        self.editor.wait_until_idle()

    def update_map(self, strokes, scribbles):
        for points, label in strokes:
            self.editor.add_stroke(points, str(label), SCRIBBLE_WIDTH)
        return np.array(self.editor.class_names, np.int16).take(self.editor.predict_window())


class CachedForest(PixelForest):
    """Predicts every ``stride``-th row and column."""

    def __init__(self, image, stride):
        super().__init__()
        self.stride = stride
        self.features = self.compute_features(image).reshape(*image.shape[:2], -1)
        self.sample = self.features[::stride, ::stride].copy()

    def update_map(self, strokes, scribbles):
        y = scribbles[scribbles >= 0]
        self.forest.fit(self.features[scribbles >= 0], y, np.bincount(y)[y] ** -self.balance)
        classes = self.forest.predict(self.sample.reshape(-1, self.sample.shape[2]))
        rows, columns = (np.arange(length) // self.stride for length in scribbles.shape)
        return classes.reshape(self.sample.shape[:2])[np.ix_(rows, columns)]


class Refitted:
    """Fits ``model`` to all the strokes in each round."""

    def __init__(self, image, make_model):
        self.image, self.model = image, make_model()

    def update_map(self, strokes, scribbles):
        is_peer = not isinstance(self.model, vgcn.VGCNSegmenter)
        arguments = [scribbles.max() + 1] if is_peer else []
        return self.model.fit([self.image], [scribbles], *arguments).predict(self.image)


def make_refitted_segmenter(backbone):
    make_model = partial(vgcn.VGCNSegmenter, backbone=backbone, model="vgcn-hops", random_state=0)
    return partial(Refitted, make_model=make_model)


METHODS = {
    "interactive": ("`InteractiveSegmenter`", Editor),
    "plain": ("The same, without a backbone", partial(Editor, backbone="none")),
    "forest": ("Pixel forest, a quarter of the pixels", partial(CachedForest, stride=2)),
    "full-forest": ("Pixel forest, all pixels", partial(CachedForest, stride=1)),
    "probe": ("Linear probe on DINOv2", partial(Refitted, make_model=PatchLinearProbe)),
    "fit": ("`VGCNSegmenter.fit`, without a backbone", make_refitted_segmenter("none")),
    "fit-backbone": (
        "`VGCNSegmenter.fit`, with a backbone",
        make_refitted_segmenter(DEFAULT_BACKBONE),
    ),
}


def run_session(method, labels, choose_stroke):
    """Return each round's mean IoU and CPU seconds, and the drawn pixels that keep their class."""
    scribbles, strokes = np.full_like(labels, -1), simulate_first_strokes(labels)
    targets, scores, seconds = np.where(np.isin(labels, list_classes(labels)), labels, -1), [], []
    for _ in range(REPORTED_ROUNDS[-1] + 1):
        for stroke in strokes:
            rasterize_stroke(stroke, scribbles)
        start = time.process_time()
        prediction = method.update_map(strokes, scribbles)
        seconds.append(time.process_time() - start)
        scores.append(compute_mean_iou([prediction], [targets], labels.max() + 1))
        strokes = list(filter(None, [choose_stroke(method, labels, prediction)]))
    return scores, seconds, np.mean((prediction == scribbles)[scribbles >= 0])


def choose_correction(method, labels, prediction):
    return simulate_correction(labels, prediction)


def choose_suggested_stroke(method, labels, prediction):
    location = method.editor.suggest_location(wait=True)
    return location and simulate_stroke_at(labels, location.x, location.y)


def choose_random_stroke(rng, method, labels, prediction):
    return simulate_stroke_at(labels, *rng.uniform(0, labels.shape[::-1]))


def print_corrections(crops, method_names):
    rounds = (f"After {count}" for count in REPORTED_ROUNDS)
    print_header("Mean IoU", *rounds, "Drawn pixels kept", "CPU time of a round")
    for title, make_method in map(METHODS.get, method_names):
        sessions = [run_session(make_method(image), y, choose_correction) for image, y in crops]
        scores, seconds, kept = zip(*sessions, strict=True)
        cells = (f"{score:.1f}" for score in np.mean(scores, axis=0)[list(REPORTED_ROUNDS)])
        print_row(title, *cells, f"{np.mean(kept):.1%}", f"{1000 * np.median(seconds):,.0f} ms")


def print_suggestions(crops):
    """Print the scores, and the strokes that reach the score of 20 strokes at random locations."""
    print_header("Strokes at", *(f"After {n}" for n in REPORTED_ROUNDS), "To match 20 random")
    choose_random = partial(choose_random_stroke, np.random.default_rng(0))
    target = None
    for title, choose_stroke, repeat_count in (
        ("Random locations", choose_random, 3),
        ("Suggested locations", choose_suggested_stroke, 1),
    ):
        sessions = [run_session(Editor(x), y, choose_stroke)[0] for x, y in crops * repeat_count]
        scores = np.mean(sessions, axis=0)
        target = scores[-1] if target is None else target
        count = np.argmax(scores >= target) if scores.max() >= target else "over 20"
        print_row(title, *(f"{score:.1f}" for score in scores[list(REPORTED_ROUNDS)]), str(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["dubai", "camvid", "glands"])
    parser.add_argument("directory")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--suggestions", action="store_true")
    arguments = parser.parse_args()
    (_, _, test), _ = load_splits(arguments.name, arguments.directory)
    crops = load_crops(test, CROP_COUNT)
    if arguments.suggestions:
        print_suggestions(crops)
    else:
        print_corrections(crops, arguments.methods)


if __name__ == "__main__":
    main()
