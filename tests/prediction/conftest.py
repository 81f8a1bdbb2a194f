import pytest

import vgcn
from tests.synthetic_images import make_striped_image


@pytest.fixture(scope="package")
def model():
    """Return a classifier of stripe periods of 3 and 6 microns, on 24-pixel tiles at 0.5 mpp."""
    y = ["fine", "wide"] * 60
    tiles = [
        make_striped_image(24, 24, 6 if name == "fine" else 12, seed) for seed, name in enumerate(y)
    ]
    return vgcn.VGCNClassifier(n_segments=16, epochs=10, mpp=0.5, random_state=0).fit(tiles, y)


@pytest.fixture(scope="package")
def run_directory(model, tmp_path_factory):
    model.save(directory := tmp_path_factory.mktemp("run"))
    return directory
