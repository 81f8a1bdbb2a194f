"""Add custom node features: the minimum and maximum intensity of each region."""

import numpy as np
from scipy import ndimage

import vgcn

digits = vgcn.load_dataset("digits")
graphs = vgcn.images_to_graphs(digits.images, digits.y, keep_labels=True)

features = []
for image, graph in zip(digits.images, graphs, strict=True):
    extremes = ndimage.extrema(image[..., 0] / 255, graph.labels, range(graph.num_nodes))[:2]
    features.append(np.column_stack([graph.x, *extremes]))
graphs = graphs.with_features(features)

model = vgcn.VGCNClassifier(epochs=4, random_state=0).fit(graphs[:1400])
print(f"accuracy {model.score(graphs[1400:]):.3f}")
