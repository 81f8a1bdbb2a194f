"""Training hyperparameters and options."""

from dataclasses import dataclass

from vgcn.settings.backbones import AUTO, parse_backbone_option
from vgcn.settings.checks import (
    check_choice,
    check_integer,
    check_number,
    check_thread_count,
    to_bool,
)
from vgcn.settings.declaration import (
    MACHINE_TOPIC,
    TRAINING_TOPIC,
    declare_setting,
    get_setting_fields,
    validate_settings,
)

# The keys of a recipe in files. Each is also the public name of its field.
STORED_KEYS = (
    "epochs",
    "batch_size",
    "learning_rate",
    "patience",
    "flips",
    "decay",
    "halve_after",
    "drops",
    "muon",
    "label_smoothing",
    "balance",
    "calibrate",
    "average_flips",
    "smooth",
    "finer",
    "shift",
    "colour",
    "blur",
    "resegment",
    "warp",
    "noise",
)
FLIP_MODES = ("auto", "none", "horizontal", "all")
NO_AUGMENTATION = {"flips": "none", "shift": 0.0, "colour": 0.0, "blur": 0.0, "resegment": 0.0}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Training hyperparameters.

    The defaults are the paper's protocol: Adam at a constant learning rate, with early stopping.

    Attributes:
        epochs: Maximum number of epochs.
        batch_size: Number of graphs per optimiser step.
        learning_rate: The optimiser's learning rate.
        patience: Number of epochs without validation improvement after which training stops and
            the best weights are restored. None disables early stopping.
        flips: Flip and rotation augmentation: ``"none"``, ``"horizontal"``, ``"all"``, or
            ``"auto"`` to select it from the data.
        decay: Whether to warm the learning rate up, and then decay it linearly to zero.
        halve_after: Halve the learning rate after more than this many epochs without a lower
            validation loss, and stop when it is below 1% of its initial value.
        drops: Fractions of ``epochs`` at which the learning rate is divided by 10.
        muon: Whether to train the hidden weight matrices with Muon, at a learning rate that is
            proportional to Adam's.
        label_smoothing: Fraction of each target that is distributed over all classes.
        balance: Whether to oversample rare classes.
        calibrate: Whether to fit the softmax temperature on the validation images.
        average_flips: Whether to average the logits over all flips at prediction time.
        smooth: Whether to smooth the class boundaries in a segmentation map.
        finer: If nonzero, average the segmentation map with a second one whose region size is
            multiplied by this factor.
        shift: Maximum random translation, as a fraction of the image's side.
        colour: Maximum change of contrast and brightness. The maximum change of tint is half.
        blur: Fraction of graphs whose texture features are attenuated, as by resampling.
        resegment: Fraction of images that are randomly transformed and segmented again.
        warp: Maximum rotation of those images, in radians. The zoom range scales with it.
        noise: Fraction of those images that receive Gaussian or salt-and-pepper noise.

    Raises:
        ValueError: If ``epochs``, ``batch_size``, ``learning_rate``, ``patience`` or ``flips``
            is invalid.

    Examples:
        >>> import vgcn
        >>> recipe = vgcn.Recipe(epochs=20, flips="horizontal")
        >>> recipe.epochs, recipe.learning_rate
        (20, 0.001)
    """

    epochs: int = declare_setting(
        300, TRAINING_TOPIC, (check_integer,), "Maximum number of passes over the training images."
    )
    batch_size: int = declare_setting(128, TRAINING_TOPIC, (check_integer,), "Graphs per step.")
    learning_rate: float = declare_setting(
        0.001, TRAINING_TOPIC, (check_number, 1e-9, 10), "The optimiser's step size."
    )
    patience: int | None = declare_setting(
        10,
        TRAINING_TOPIC,
        (check_integer,),
        "Stop after this many epochs without validation improvement, and restore the best weights.",
    )
    flips: str = declare_setting(
        "none",
        TRAINING_TOPIC,
        (check_choice, FLIP_MODES),
        "Flip and rotation augmentation: none, horizontal, all, or auto to select from the data.",
    )
    decay: bool = False
    halve_after: int | None = None
    drops: tuple[float, ...] = ()
    muon: bool = False
    label_smoothing: float = 0.0
    balance: bool = False
    calibrate: bool = False
    average_flips: bool = False
    smooth: bool = False
    finer: float = 0.0
    shift: float = 0.0
    colour: float = 0.0
    blur: float = 0.0
    resegment: float = 0.0
    warp: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        self.__dict__.update(
            validate_settings(self, get_setting_fields(self)), drops=tuple(self.drops)
        )

    def to_json(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in STORED_KEYS}


def _skip_validation[T](name: str, value: T) -> T:
    """Return ``value`` unchanged, for a setting whose choices depend on the model or hardware."""
    return value


@dataclass(eq=False, repr=False, kw_only=True)
class FitOptions:
    """Training options whose defaults do not depend on the model."""

    preset: str = declare_setting(
        "balanced",
        TRAINING_TOPIC,
        (_skip_validation,),
        "The trade-off between time and accuracy: fast, balanced or best.",
    )
    backbone: str = declare_setting(
        AUTO,
        TRAINING_TOPIC,
        (parse_backbone_option,),
        "A pretrained feature extractor: a Hugging Face name or a directory; none; or auto, which "
        "uses DINOv2-small if it improves the score on held-out training data.",
    )
    fine_tune: bool | None = declare_setting(
        None,
        TRAINING_TOPIC,
        (to_bool,),
        "Also train the backbone's last layers. By default, only a segmenter does, under the "
        "preset best on a GPU.",
    )
    augment: bool = declare_setting(
        True, TRAINING_TOPIC, (to_bool,), "Apply random augmentation to the training images."
    )
    validation_fraction: float = declare_setting(
        0.1,
        TRAINING_TOPIC,
        (check_number, 0, 0.9),
        "The fraction of each class that is held out for early stopping or calibration. A "
        "segmenter holds out whole images, by default a tenth of 50 or more.",
    )
    device: str = declare_setting(
        "auto", MACHINE_TOPIC, (_skip_validation,), "A PyTorch device, or auto: CUDA if available."
    )
    precision: str = declare_setting(
        "auto",
        MACHINE_TOPIC,
        (_skip_validation,),
        "fp32, bf16, or auto: bf16 if the processor supports it.",
    )
    n_jobs: int | None = declare_setting(
        -1, MACHINE_TOPIC, (check_thread_count,), "Threads that build graphs; -1 is one per core."
    )
