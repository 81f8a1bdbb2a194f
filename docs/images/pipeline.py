"""Draws pipeline.png: one photo at each stage. Run it with the `dev` extra installed."""

from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from skimage import data

import vgcn

STAGES = [
    ("1. Open", "io/decoders.py", "The file becomes an ImageSource."),
    ("2. Prepare", "io/preprocessing.py", "It gets the model's size and values."),
    ("3. Divide into regions", "superpixels/", "Similar pixels are grouped."),
    ("4. Measure", "features/", "Each region gets a row of numbers."),
    ("5. Connect", "geometry/, graphs/", "Regions that touch share an edge."),
    ("6. Classify", "nn/, prediction/", "A network reads the graph."),
]
PHOTOS = {"cat": data.cat(), "coffee": data.coffee(), "rocket": data.rocket()}
BLUE, GREEN, GREY = "#0b57d0", "#0a7d33", "#57606a"


def crops(photo: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    corners = random.integers(0, np.subtract(photo.shape[:2], (240, 360)), (30, 2))
    return [photo[y : y + 240, x : x + 360] for y, x in corners]


random = np.random.default_rng(0)
images = [crop for photo in PHOTOS.values() for crop in crops(photo, random)]
model = vgcn.VGCNClassifier(n_segments=70, working_size=80, epochs=8, random_state=0, n_jobs=1)
model.fit(images, np.repeat(list(PHOTOS), 30))
photo = PHOTOS["cat"]
graph = vgcn.image_to_graph(photo, settings=model.settings_)
(height, width), diagram = graph.shape, graph.voronoi

figure = Figure((12, 7.4), facecolor="white")
figure.subplots_adjust(0.015, 0.055, 0.985, 0.9, 0.17, 0.5)
axes = figure.subplots(2, 3).ravel()
means = graph.x[:, :3]
pictures = photo, graph.image, graph.image, means[graph.labels], 0.7 + 0.3 * means[graph.labels]
for ax, picture in zip(axes, pictures, strict=False):
    ax.imshow(picture, extent=(0, width, height, 0), aspect="auto", interpolation="nearest")
    ax.set_axis_off()
outlines = list(diagram.vertices[diagram.edges])
axes[2].add_collection(LineCollection(outlines, colors="white", linewidths=2.6), autolim=False)
axes[2].add_collection(LineCollection(outlines, colors=BLUE, linewidths=1.2), autolim=False)
axes[4].add_collection(LineCollection(list(graph.pos[graph.pairs]), colors=GREEN, linewidths=1.1))
axes[4].scatter(*graph.pos.T, 60, means, edgecolors=GREEN, zorder=3)

for row, (name, p) in enumerate(zip(PHOTOS, model.predict_proba([photo])[0], strict=True)):
    axes[5].barh(row, [1, p], 0.5, color=["#e6e9ed", BLUE])
    axes[5].text(-0.04, row, name, ha="right", va="center", size=14)
axes[5].set(xlim=(-0.36, 1), ylim=(2.7, -0.7))
axes[5].set_axis_off()

for i, (ax, (title, code, text)) in enumerate(zip(axes, STAGES, strict=True)):
    ax.text(0, 1.16, title, size=16, weight="bold", transform=ax.transAxes)
    ax.text(0, 1.05, text, size=13, transform=ax.transAxes)
    ax.text(0, -0.1, code, size=12, family="monospace", color=GREY, transform=ax.transAxes)
    if i % 3 < 2:
        arrow = {"arrowstyle": "-|>", "color": GREY, "linewidth": 2, "mutation_scale": 20}
        ax.annotate("", (1.15, 0.5), (1.02, 0.5), "axes fraction", arrowprops=arrow)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
