"""How well superpixels follow annotated boundaries: vgcn against its peers."""

from collections import defaultdict
from functools import partial

import numpy as np
from fast_slic.avx2 import SlicAvx2
from skimage.segmentation import slic

import vgcn
from benchmarks.common import (
    format_duration,
    make_call_runner,
    parse_arguments,
    print_header,
    print_row,
    time_runners,
)
from benchmarks.superpixel_metrics import iter_test_crops, score_superpixels

COMPACTNESS = 12.5
PEERS = {
    "fast-slic": lambda image, region_count: SlicAvx2(
        region_count, compactness=COMPACTNESS, num_threads=1
    ).iterate(image),
    "scikit-image": partial(slic, compactness=COMPACTNESS),
}
CASES = [("fast-slic", 100), ("fast-slic", 400), ("fast-slic", 1000), ("scikit-image", 400)]


def measure_dataset(name, crops):
    results = defaultdict(list)
    for image, ground_truth in crops:
        for peer, requested_count in CASES:
            segment_peer = partial(PEERS[peer], image, requested_count)
            # A peer only approximates the requested count, so vgcn gets the peer's actual count.
            count = len(np.unique(segment_peer()))
            methods = {
                peer: segment_peer,
                "vgcn": partial(vgcn.segment, image, count, compactness=COMPACTNESS, n_jobs=1),
            }
            runners = {method: make_call_runner(segment) for method, segment in methods.items()}
            timings = time_runners(runners, 5 if peer == "fast-slic" else 1)
            results[peer, requested_count].append(
                [
                    (count, *score_superpixels(segment() + 1, ground_truth), timings[method])
                    for method, segment in methods.items()
                ]
            )
    for (peer, _), rows in results.items():
        (count, _), *score_pairs, (peer_seconds, vgcn_seconds) = np.mean(rows, axis=0).T
        print_row(
            name,
            peer,
            f"{count:.0f}",
            *("{:.4f}, {:.4f}".format(*pair) for pair in score_pairs),
            f"{format_duration(peer_seconds)}, {format_duration(vgcn_seconds)}",
            f"{peer_seconds / vgcn_seconds:.1f}x",
        )


def main():
    directories = parse_arguments(__doc__, camvid="as for `regions`", dubai="as for `regions`")
    print_header(
        "Data",
        "Peer",
        "Regions",
        "Boundary recall: peer, vgcn",
        "Achievable accuracy",
        "Boundary density",
        "Time",
        "Ratio",
    )
    for name, directory in zip(("camvid", "dubai"), directories, strict=True):
        measure_dataset(name, iter_test_crops(name, directory))


if __name__ == "__main__":
    main()
