"""The settings that determine the graph of an image."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from vgcn.settings.backbones import BackboneConfig, resolve_backbone_name
from vgcn.settings.checks import check_choice, check_integer, check_number, to_bool
from vgcn.settings.declaration import (
    DRAWING_TOPIC,
    GRAPHS_TOPIC,
    PRETRAINED_TOPIC,
    REGIONS_TOPIC,
    declare_setting,
    document_settings,
    get_setting_fields,
)
from vgcn.settings.inputs import INPUT_KEYS, TISSUE, InputContract, PixelFormat
from vgcn.settings.option_format import format_flag, format_option

DEFAULT_SEGMENTS = 64
METHODS = ("snic", "slic", "slico", "manifold-slic", "turbopixels", "lsc", "wavemesh", "grid")
UNSEEDED_METHODS = ("wavemesh",)  # These take no seeds, and treat n_segments as an upper bound.
METRICS = ("euclidean", "manhattan", "chebyshev", "geodesic")
FEATURES = ("plain", "rich")
CUSTOM_FEATURES = "custom"  # Set by `GraphSet.with_features`.
EDGE_RULES = ("voronoi", "rag", "delaunay", "knn")
# The keys of the settings in files. Each is also the public name of its field.
STORED_KEYS = (
    *INPUT_KEYS,
    "n_segments",
    "region_size",
    "method",
    "metric",
    "coarse",
    "compactness",
    "features",
    "edges",
    "k",
    "max_skew",
    "alpha",
    "backbone",
    "pretrained",
    "own_regions",
    "algorithm_version",
)
MUTUALLY_EXCLUSIVE_SETTINGS = (("n_segments", "region_size"), ("level", "mpp"))


def _check_features(name: str, value: object) -> str:
    return CUSTOM_FEATURES if value == CUSTOM_FEATURES else check_choice(name, value, FEATURES)


@dataclass(frozen=True, kw_only=True)
class GraphSettings(InputContract):
    """Immutable settings for building graphs. Saved graph sets and models store theirs.

    Raises:
        ValueError: If a setting is invalid, or two settings conflict.

    Examples:
        >>> import vgcn
        >>> settings = vgcn.GraphSettings(n_segments=100, features="rich")
        >>> settings.n_segments, settings.method
        (100, 'snic')
    """

    n_segments: int | None = declare_setting(
        None, REGIONS_TOPIC, (check_integer,), "Regions per image."
    )
    region_size: float | None = declare_setting(
        None,
        REGIONS_TOPIC,
        (check_number, 1, 1e9),
        "Instead of a region count: the side of a typical region, in pixels.",
    )
    method: str = declare_setting(
        "snic", REGIONS_TOPIC, (check_choice, METHODS), f"One of {', '.join(METHODS)}."
    )
    metric: str = declare_setting(
        "euclidean",
        REGIONS_TOPIC,
        (check_choice, METRICS),
        f"SNIC's distance metric: {', '.join(METRICS)}.",
    )
    coarse: bool = declare_setting(
        True, REGIONS_TOPIC, (to_bool,), "Segment a downsampled image, then refine the boundaries."
    )
    compactness: float = declare_setting(
        12.5,
        REGIONS_TOPIC,
        (check_number, 1e-12, 1e12),
        "Higher values give rounder regions; lower values follow colour more closely.",
    )
    features: str = declare_setting(
        "plain",
        GRAPHS_TOPIC,
        (_check_features,),
        "plain is colour and position; rich adds shape and texture.",
    )
    edges: str = declare_setting(
        "voronoi",
        GRAPHS_TOPIC,
        (check_choice, EDGE_RULES),
        "voronoi connects regions that share a side or a corner, rag those that share a side, "
        "delaunay triangulates the centroids, and knn connects each to its k nearest neighbours.",
    )
    k: int = declare_setting(
        8, GRAPHS_TOPIC, (check_integer,), "The number of neighbours for knn edges."
    )
    max_skew: float | None = declare_setting(
        None,
        GRAPHS_TOPIC,
        (check_number, 0, 90),
        "Drop edges more than this many degrees from perpendicular to their boundary.",
    )
    alpha: float = declare_setting(
        1.0,
        DRAWING_TOPIC,
        (check_number, 0, math.inf),
        "The tolerance for simplifying region boundaries, in pixels.",
    )
    backbone: str | None = declare_setting(
        None,
        PRETRAINED_TOPIC,
        (resolve_backbone_name,),
        "Append the features of this pretrained network to each region: a Hugging Face name, a "
        "directory, or auto for DINOv2-small.",
    )
    pretrained: BackboneConfig | None = None  # Set when graphs are built.
    own_regions: bool = False  # Whether the regions come from user-supplied labels or seeds.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric != "euclidean" and self.method != "snic":
            raise ValueError(
                f"{format_option('metric', self.metric)} applies to region growing, so "
                f"{format_flag('method')} must be snic, not {self.method}."
            )
        if self.n_segments is not None and self.region_size is not None:
            raise ValueError(
                f"Give either {format_flag('n_segments')} or {format_flag('region_size')}, "
                "not both."
            )
        if self.max_skew is not None and self.edges not in ("voronoi", "rag"):
            raise ValueError(
                f"{format_flag('max_skew')} applies to shared boundaries, so "
                f"{format_flag('edges')} must be voronoi or rag, not {self.edges}."
            )

    @property
    def has_fixed_region_count(self) -> bool:
        """Whether the number of regions is independent of the image's content."""
        return self.method not in UNSEEDED_METHODS and not self.mask

    @property
    def has_custom_features(self) -> bool:
        return self.features == CUSTOM_FEATURES

    @property
    def connects_adjacent_regions(self) -> bool:
        """Whether the edges are exactly the pairs of regions that touch."""
        return self.edges in ("voronoi", "rag") and self.max_skew is None

    def compute_region_side(self, pixel_count: float) -> float:
        """Return the side of a typical region, in an image with ``pixel_count`` pixels."""
        return self.region_size or math.sqrt(pixel_count / self.count_regions(int(pixel_count)))

    def count_regions(self, pixel_count: int) -> int:
        """Return the number of regions for an image with ``pixel_count`` valid pixels."""
        if self.region_size:
            return max(1, round(pixel_count / self.region_size**2))
        return min(self._effective_n_segments or pixel_count, pixel_count)

    @property
    def _effective_n_segments(self) -> int | None:
        return self.n_segments or (None if self.method in UNSEEDED_METHODS else DEFAULT_SEGMENTS)

    def changed(self, **changes: Any) -> GraphSettings:
        """Return a copy with some settings replaced.

        Setting ``n_segments`` clears ``region_size``, setting ``level`` clears ``mpp``, and vice
        versa.

        Args:
            **changes: New values, by field name.

        Returns:
            The modified copy, or this object if nothing changes.

        Raises:
            ValueError: If a value is invalid, or two settings conflict.

        Examples:
            >>> import vgcn
            >>> settings = vgcn.GraphSettings(n_segments=100).changed(region_size=8)
            >>> settings.n_segments, settings.region_size
            (None, 8.0)
        """
        for names in MUTUALLY_EXCLUSIVE_SETTINGS:
            if any(changes.get(name) is not None for name in names):
                changes = dict.fromkeys(names) | changes
        if changes.get("backbone", self.backbone) != self.backbone:
            changes = {"pretrained": None} | changes
        is_unchanged = all(getattr(self, name, ...) is changes[name] for name in changes)
        return self if is_unchanged else replace(self, **changes)

    def with_pixel_format(self, pixel_format: PixelFormat | None) -> GraphSettings:
        """Return a copy with ``pixel_format`` replaced, skipping validation for speed."""
        copy = object.__new__(GraphSettings)
        object.__setattr__(copy, "__dict__", self.__dict__.copy())
        copy.__dict__["pixel_format"] = pixel_format
        return copy

    def with_custom_regions(self, is_custom: bool) -> GraphSettings:
        return self if is_custom == self.own_regions else replace(self, own_regions=is_custom)

    def list_differences(self, other: GraphSettings, *, reduced: bool = True) -> list[str]:
        """Describe each setting of ``other`` that would change a network's input.

        ``reduced`` is whether any image is large enough to be downsampled under ``coarse``.
        """
        expected, actual = self._get_effective_values(), other._get_effective_values()
        is_relevant = {
            "coarse": reduced,
            "k": self.edges == other.edges == "knn",
            "alpha": False,
            "nodata": False,  # It describes the files, not the graphs.
            "mpp": bool(self.mpp and other.mpp),  # An unknown pixel size matches every value.
            "working_size": False,  # The image sizes stored with the graphs reveal a difference.
            "backbone": not (self.pretrained and other.pretrained),  # Compared by revision.
        }
        differences = [
            f"{format_option(name, actual[name])} instead of {expected[name]!r}"
            for name in expected
            if is_relevant.get(name, True) and actual[name] != expected[name]
        ]
        if (
            self.mask
            and other.mask
            and (self.algorithm_version < 4) != (other.algorithm_version < 4)
        ):
            differences.append(f"the tissue mask of algorithm_version {other.algorithm_version}")
        if self.pretrained and other.pretrained and self.pretrained != other.pretrained:
            differences.append("the backbone used in another way")
        if self.pixel_format and other.pixel_format:
            differences += self._list_format_differences(self.pixel_format, other.pixel_format)
        return differences

    def _list_format_differences(self, expected: PixelFormat, actual: PixelFormat) -> list[str]:
        if actual.channels != expected.channels:
            return [f"{actual.channels} channel(s) instead of {expected.channels}"]
        if not self.value_range and any(
            expected.get_value_range(dtype_family) not in (None, (low, high))
            for dtype_family, low, high in actual.value_ranges
        ):
            return [f"value ranges {actual.value_ranges} instead of {expected.value_ranges}"]
        return []

    def _get_effective_values(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in get_setting_fields(self)}
        n_segments = None if self.region_size else self._effective_n_segments
        return values | {"n_segments": n_segments, "level": self.level or 0}

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in STORED_KEYS} | {
            "pretrained": self.pretrained and self.pretrained.to_json(),
            "pixel_format": self.pixel_format and self.pixel_format.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> GraphSettings:
        pixel_format = stored["pixel_format"] and PixelFormat.from_json(
            dict(stored["pixel_format"])
        )
        pretrained = stored.get("pretrained") and BackboneConfig.from_json(stored["pretrained"])
        # Format 1 has no "coarse" key, and never downsampled an image.
        return cls(
            **{"coarse": False, **stored, "pixel_format": pixel_format, "pretrained": pretrained}
        )


document_settings(get_setting_fields(GraphSettings))(GraphSettings)
_DEFAULT_SETTINGS = GraphSettings()
# These are memoised because validation takes a third as long as building a small image's graph.
_apply_changes = lru_cache(maxsize=32, typed=True)(GraphSettings.changed)
_apply_changes_to_defaults = lru_cache(maxsize=32, typed=True)(_DEFAULT_SETTINGS.changed)


@cache
def _get_option_names(topics: tuple[str, ...]) -> dict[str, None]:
    """Return the names of the settings in ``topics``, as an ordered set."""
    return dict.fromkeys(field.name for field in get_setting_fields(GraphSettings, *topics))


def resolve_settings(
    settings: GraphSettings | None,
    n_segments: int | None,
    options: dict[str, Any],
    mask: object = None,
    topics: tuple[str, ...] = (),
) -> GraphSettings:
    """Apply ``n_segments``, ``options`` and ``mask`` to ``settings``, or to the defaults.

    If ``topics`` is not empty, reject the options that belong to other topics.
    """
    if unknown_names := options and options.keys() - _get_option_names(topics):
        raise ValueError(
            f"There is no option {min(unknown_names)!r} here. The options are "
            f"{', '.join(_get_option_names(topics))}."
        )
    changes = options if n_segments is None else options | {"n_segments": n_segments}
    if mask is not None:  # A user mask overrides the tissue mask.
        changes = changes | {"mask": mask if isinstance(mask, str) and mask == TISSUE else None}
    try:
        if settings is None:
            settings = _apply_changes_to_defaults(**changes)
        elif changes:
            settings = _apply_changes(settings, **changes)
    except TypeError:  # An option is unhashable.
        settings = (settings or _DEFAULT_SETTINGS).changed(**changes)
    if settings.features == CUSTOM_FEATURES:
        raise ValueError(
            "Custom features cannot be computed from an image. Build the graphs with "
            "features='plain', and add the features with GraphSet.with_features."
        )
    return settings
