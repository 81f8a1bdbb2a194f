"""Opening a saved model of either task."""

from typing import TYPE_CHECKING, Any

from vgcn.prediction.image_predictor import ImagePredictor
from vgcn.prediction.model_file import load_trained_model
from vgcn.settings.models import DEFAULT_MODEL, KERNEL_MODEL, MIL_MODEL
from vgcn.storage.files import PathLike

if TYPE_CHECKING:
    from vgcn.classifier import VGCNClassifier
    from vgcn.prediction.region_predictor import RegionPredictor
    from vgcn.segmenter import VGCNSegmenter


def load_model(folder: PathLike, **options: Any) -> VGCNClassifier | VGCNSegmenter:
    """Read a model that its ``save`` or ``vgcn train`` wrote.

    Args:
        folder: The directory of the model or run, or the model's file.
        **options: The estimator's, such as ``device`` and ``precision``. A model of your own needs
            its ``model`` again, since the file holds no code.

    Returns:
        A fitted `VGCNClassifier` or `VGCNSegmenter`.

    Raises:
        ValueError: The file is missing, damaged, or of a newer format.

    Examples:
        >>> import numpy as np, vgcn
        >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
        >>> vgcn.VGCNClassifier(epochs=1).fit(images, ["dark"] * 4 + ["light"] * 4).save("run")
        >>> vgcn.load_model("run", device="cpu").classes_.tolist()
        ['dark', 'light']
    """
    trained, saved = load_trained_model(folder, options.get("model"))
    # Formats 1 to 5 lack the option, and there the default model chose these two.
    model = DEFAULT_MODEL if trained.family in (MIL_MODEL, KERNEL_MODEL) else trained.family
    if trained.legend:
        from vgcn.segmenter import VGCNSegmenter

        estimator: VGCNClassifier | VGCNSegmenter = VGCNSegmenter()
    else:  # This does not import PyTorch.
        from vgcn.classifier import VGCNClassifier

        estimator = VGCNClassifier()
    estimator.set_params(**{"model": model} | saved | options).trained_ = trained
    return estimator


def load_predictor(directory: PathLike, **options: object) -> ImagePredictor | RegionPredictor:
    """Read a model as a `Predictor`, which cannot train and is ready sooner."""
    trained, saved = load_trained_model(directory)
    predictor: ImagePredictor | RegionPredictor = ImagePredictor()
    if trained.legend:
        from vgcn.prediction.region_predictor import RegionPredictor

        predictor = RegionPredictor()
    vars(predictor).update(options, trained_=trained, mask=saved.get("mask"))
    return predictor
