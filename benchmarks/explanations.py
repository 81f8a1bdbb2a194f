"""Faithfulness of explanations: the drop in probability from masking top or random regions."""

import numpy as np

import vgcn
from benchmarks.common import parse_arguments, read_split

IMAGE_COUNT = 500
MASKED_FRACTION = 0.2


def main():
    run, source = parse_arguments(__doc__, run="the output of `vgcn train`", data="its dataset")
    model, dataset = vgcn.load_model(run), vgcn.load_dataset(source)
    test_indices = [i for i, row in enumerate(read_split(run)) if row["split"] == "test"]
    rng = np.random.default_rng(0)
    model.trained_.ood_detector = None  # Every masked graph would be out-of-distribution.

    drops = []
    for index in rng.permutation(test_indices)[:IMAGE_COUNT]:
        explanation = model.explain(dataset.images[index])
        node_count = len(explanation.contributions)
        masked_graphs = vgcn.GraphSet.of(explanation.graph)[[0, 0]]
        orders = np.argsort(-explanation.contributions), rng.permutation(node_count)
        for x, order in zip(np.split(masked_graphs.arrays.x, 2), orders, strict=True):
            x[order[: round(MASKED_FRACTION * node_count)]] = model.trained_.feature_mean
        class_index = model.classes_.tolist().index(explanation.label)
        drops.append(explanation.probability - model.predict_proba(masked_graphs)[:, class_index])
    top_drop, random_drop = np.mean(drops, axis=0)
    print(
        f"\nThe fifth with the highest contributions: {top_drop:.3f}. "
        f"A random fifth: {random_drop:.3f}."
    )


if __name__ == "__main__":
    main()
