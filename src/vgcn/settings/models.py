"""The names of the models, which unlike the registry of their networks need no PyTorch."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

DEFAULT_MODEL = "vgcn-geo"  # As an option, it lets the plan choose among vgcn's own models.
MIL_MODEL = "vgcn-attend"
PROBE_MODEL = "vgcn-probe"
UNET_MODEL = "vgcn-unet"
KERNEL_MODEL = "vgcn-hops"
SPECTRAL_MODEL = "vgcn-spectral"
INSTANCE_MODEL = "vgcn-instance"
CORRECTED_MODEL = "vgcn-corrected"  # Only `InteractiveSegmenter` makes it.
CUSTOM_MODEL = "own"  # The stored name of a user's network.

# A name, or a function from the feature count and the class count to a module.
type ModelLike = str | Callable[[int, int], nn.Module]


def get_model_family(model: str) -> str:
    """Return the name of ``model`` in a run's summary and in a file's header."""
    return DEFAULT_MODEL if model in (PROBE_MODEL, UNET_MODEL) else model
