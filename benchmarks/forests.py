"""Random forests on pixels, as in ilastik and QuPath, and on vgcn's regions."""

import math

import numpy as np
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import vgcn

MAX_TRAIN_SAMPLES = 100_000
MAX_TRAIN_IMAGES = 40


class PixelForest:
    """A forest on scikit-image's intensity, edge and texture features, up to ``sigma_max``.

    With 0, it takes the band values alone. A class is weighted by its frequency ** -``balance``.
    """

    def __init__(
        self, sigma_max=16, min_samples_leaf=1, balance=0.4, use_position=False, tree_count=50
    ):
        self.sigma_max, self.balance, self.use_position = sigma_max, balance, use_position
        self.forest = RandomForestClassifier(
            tree_count, min_samples_leaf=min_samples_leaf, n_jobs=-1, random_state=0
        )

    def fit(self, images, labels, class_count):
        rng, step = np.random.default_rng(0), math.ceil(len(images) / MAX_TRAIN_IMAGES)
        samples, samples_per_image = [], MAX_TRAIN_SAMPLES * step // len(images)
        for image, target in zip(images[::step], labels[::step], strict=True):
            x, y = self.extract_samples(image, target, class_count)
            indices = rng.permutation(np.flatnonzero(y >= 0))[:samples_per_image]
            samples.append((x[indices], y[indices]))
        x, y = map(np.concatenate, zip(*samples, strict=True))
        self.forest.fit(x, y, np.float_power(np.bincount(y)[y], -self.balance))
        return self

    def extract_samples(self, image, labels, class_count):
        return self.compute_features(image), labels.ravel()

    def compute_features(self, image):
        x = image.astype(np.float32)
        if self.sigma_max:
            x = multiscale_basic_features(x, sigma_min=1, sigma_max=self.sigma_max, channel_axis=-1)
        if self.use_position:
            x = np.dstack([x, *np.indices(image.shape[:2], np.float32)])
        return x.reshape(-1, x.shape[-1])

    def predict(self, image):
        return self.forest.predict(self.compute_features(image)).reshape(image.shape[:2])


class RegionForest(PixelForest):
    """A forest on each region's own rich features, without message passing."""

    def __init__(self, region_size=8, **options):
        super().__init__(**options)
        self.region_size = region_size

    def extract_samples(self, image, labels, class_count):
        graph, x = self.build_graph(image)
        fractions = graph.targets(labels, class_count)
        return x, np.where(fractions.any(axis=1), fractions.argmax(axis=1), -1)

    def build_graph(self, image):
        """Return the graph of ``image``, and the feature columns that the forest uses."""
        graph = vgcn.image_to_graph(
            image, region_size=self.region_size, features="rich", compactness=15
        )
        is_used = [self.use_position or "pos" not in name for name in graph.feature_names]
        return graph, graph.x[:, is_used]

    def predict(self, image):
        graph, x = self.build_graph(image)
        return graph.paint(self.forest.predict(x))
