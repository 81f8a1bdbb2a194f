"""What the classifier and the segmenter share: their options, and scikit-learn's conventions."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from vgcn._threads import count_threads
from vgcn.graphs.graphset import GraphSet
from vgcn.prediction.model_file import save_trained_model
from vgcn.prediction.predictor import Predictor, list_graph_differences
from vgcn.settings.checks import check_choice, check_integer
from vgcn.settings.declaration import (
    GRAPHS_TOPIC,
    READING_TOPIC,
    REGIONS_TOPIC,
    TRAINING_TOPIC,
    get_setting_fields,
    make_options_class,
    validate_settings,
)
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.inputs import ReadOptions, get_user_mask
from vgcn.settings.models import DEFAULT_MODEL, ModelLike
from vgcn.settings.option_format import format_flag
from vgcn.settings.training import FitOptions, Recipe
from vgcn.storage.files import PathLike

if TYPE_CHECKING:
    from vgcn.training.request import TrainingRequest

GRAPH_OPTIONS = get_setting_fields(GraphSettings, READING_TOPIC, REGIONS_TOPIC, GRAPHS_TOPIC)
RECIPE_OPTIONS = get_setting_fields(Recipe)
ALL_OPTIONS = GRAPH_OPTIONS + RECIPE_OPTIONS + get_setting_fields(FitOptions)
_ModelOptions = make_options_class("_ModelOptions", GRAPH_OPTIONS + RECIPE_OPTIONS)


@dataclass(eq=False, repr=False, kw_only=True)
class Estimator(BaseEstimator, FitOptions, _ModelOptions, Predictor):  # type: ignore[misc, valid-type]
    _task: ClassVar[str]

    model: ModelLike = DEFAULT_MODEL
    channel_axis: int | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = False

    def _make_request(self, seed: int | None = None) -> TrainingRequest:
        """Return the checked options. Without ``seed``, draw one from ``random_state``."""
        from vgcn.nn.hardware import choose_hardware
        from vgcn.nn.registry import get_model_spec
        from vgcn.training.distributed import broadcast_from_rank_zero
        from vgcn.training.request import TrainingRequest

        check_choice(
            format_flag("preset"), self.preset, get_model_spec(self.model, self._task).presets
        )
        options = validate_settings(self, get_setting_fields(FitOptions))
        graph_options, recipe_options = (
            validate_settings(self, fields) for fields in (GRAPH_OPTIONS, RECIPE_OPTIONS)
        )
        GraphSettings(**graph_options)  # Checks the combination.
        return TrainingRequest(
            task=self._task,
            model=self.model,
            preset=self.preset,
            backbone=options["backbone"],
            fine_tune=options.get("fine_tune"),
            augment=options["augment"],
            validation_fraction=options.get("validation_fraction"),
            graph_options=graph_options,
            recipe_options=recipe_options,
            seed=broadcast_from_rank_zero(self._draw_seed) if seed is None else seed,
            read_options=ReadOptions(mask=get_user_mask(self.mask)),
            hardware=choose_hardware(self.device, self.precision),
            threads=count_threads(self.n_jobs),
            verbose=self.verbose,
        )

    def save(self, folder: PathLike) -> None:
        """Write the model into a directory, as ``model.safetensors``.

        Raises:
            sklearn.exceptions.NotFittedError: The model has not been trained.

        Examples:
            >>> import numpy as np, vgcn
            >>> images = np.repeat([40, 200], 4 * 64).astype("uint8").reshape(8, 8, 8)
            >>> vgcn.VGCNClassifier(epochs=1).fit(images, [0] * 4 + [1] * 4).save("run")
            >>> vgcn.load_model("run").classes_.tolist()
            [0, 1]
        """
        check_is_fitted(self)
        fields = GRAPH_OPTIONS + RECIPE_OPTIONS + get_setting_fields(FitOptions, TRAINING_TOPIC)
        seed = self.random_state if isinstance(self.random_state, Integral) else None
        options = validate_settings(self, fields) | {"random_state": seed}
        options |= {"model": self.model} if isinstance(self.model, str) else {}
        save_trained_model(self.trained_, folder, options)

    def check_graph_options(self, graphs: GraphSet) -> GraphSet:
        """Return the user's ``graphs``, unless the options ask for different ones."""
        requested = graphs.settings.changed(**validate_settings(self, GRAPH_OPTIONS))
        differences = list_graph_differences(requested, graphs.settings, graphs.max_image_area)
        if requested.working_size != graphs.settings.working_size:
            differences = [*differences, "another working_size"]
        if differences:
            raise ValueError(
                f"The graphs were built with {', '.join(differences)}. "
                "Leave the option out, or train on the images."
            )
        return graphs

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return check_integer("random_state", self.random_state, 0)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # The full check takes a tenth of a small prediction.
            check_is_fitted(self)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "trained_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags
