"""The built-in datasets, which are loaded by name."""

import numpy as np
from PIL import Image

from vgcn.datasets.arrays import read_cifar, read_idx_directory
from vgcn.datasets.downloads import download_dataset
from vgcn.datasets.samples import Dataset

DATASET_NAMES = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
_DIGIT_CLASSES = tuple("0123456789")
_FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_IDX_CLASSES = {"mnist": _DIGIT_CLASSES, "fashion-mnist": _FASHION_CLASSES}


def load_builtin_dataset(name: str) -> Dataset:
    """Load one of `DATASET_NAMES`, downloading it if necessary."""
    if name == "digits":
        return _load_sklearn_digits()
    first_file = download_dataset(name)[0]
    return (
        read_idx_directory(first_file.parent, _IDX_CLASSES[name])
        if name in _IDX_CLASSES
        else read_cifar(first_file)
    )


def _load_sklearn_digits() -> Dataset:
    """Return scikit-learn's 8x8 digits (0 to 16), rescaled to MNIST's size and value range."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    resized_images = [
        Image.fromarray(digit).resize((28, 28), Image.Resampling.BICUBIC) for digit in images
    ]
    return Dataset(
        np.array(resized_images)[..., None],
        y=digits.target.astype(np.int64),
        classes=_DIGIT_CLASSES,
    )
