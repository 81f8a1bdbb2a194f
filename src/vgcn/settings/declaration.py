"""Settings as dataclass fields whose metadata holds a validator, a help text and a topic.

The functions, the estimators and the CLI all derive their options from these fields.
"""

from collections.abc import Callable
from dataclasses import Field, field, fields, make_dataclass
from typing import Any, get_args

from vgcn.settings.option_format import format_flag

# Each topic is a heading in the CLI's help.
READING_TOPIC = "Reading images"
REGIONS_TOPIC = "Regions"
GRAPHS_TOPIC = "Graphs"
DRAWING_TOPIC = "Drawing"
PRETRAINED_TOPIC = "Pretrained features"
TRAINING_TOPIC = "Training"
MACHINE_TOPIC = "Machine"


def declare_setting(default: object, topic: str, check: tuple, help_text: str) -> Any:
    """Return a dataclass field. ``check`` holds a validator, followed by its extra arguments."""
    return field(default=default, metadata={"topic": topic, "help": help_text, "check": check})


def get_setting_fields(owner: Any, *topics: str) -> list[Field]:
    """Return the setting fields of the dataclass ``owner``, filtered by ``topics`` if any."""
    return [
        setting
        for setting in fields(owner)
        if setting.metadata and (not topics or setting.metadata["topic"] in topics)
    ]


def validate_settings(owner: Any, settings: list[Field]) -> dict[str, Any]:
    """Return the validated values of ``settings`` on ``owner``, omitting optional None values."""
    values = {}
    for setting in settings:
        value = getattr(owner, setting.name)
        validator, *arguments = setting.metadata["check"]
        if value is not None or type(None) not in get_args(
            owner.__dataclass_fields__[setting.name].type
        ):
            values[setting.name] = validator(format_flag(setting.name), value, *arguments)
    return values


def make_options_class(name: str, settings: list[Field]) -> Any:
    """Return a dataclass with ``settings`` as keywords. None selects the model's default."""
    types: dict[str, Any] = {setting.name: setting.type for setting in settings}
    optional_fields = [(key, field_type | None, None) for key, field_type in types.items()]
    return make_dataclass(name, optional_fields, eq=False, repr=False, kw_only=True)


def document_settings[T: type](settings: list[Field]) -> Callable[[T], T]:
    """Return a class decorator that appends the help of ``settings`` to the docstring."""

    def append_help(owner: T) -> T:
        lines = "".join(f"\n    {setting.name}: {setting.metadata['help']}" for setting in settings)
        owner.__doc__ = f"{(owner.__doc__ or '').rstrip()}\n\nKeyword Args:{lines}\n"
        return owner

    return append_help
