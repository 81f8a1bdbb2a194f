"""Inference with a backbone's ONNX program, which needs neither PyTorch nor transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from threading import Lock
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

import numpy as np
from xxhash import xxh3_64_hexdigest

from vgcn.io.errors import get_first_sentence

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from onnxruntime import InferenceSession

INPUT_NAME, HEIGHT_AXIS, WIDTH_AXIS = "pixels", "height", "width"
MAX_SESSIONS = 6  # Each session holds a copy of the weights.
_session_lock = Lock()


class BackboneJSON(TypedDict):
    """The stored form of a `Backbone`."""

    name: str
    revision: str
    width: int
    stride: int
    tokens: int
    side: int | None
    depths: NotRequired[int]


@dataclass(eq=False)
class Backbone:
    """An ONNX program from 1xHxWx3 uint8 to feature rows: prefix tokens, then row-major patches.

    A row has ``width`` columns from the last block. If ``depths`` is 2, ``width`` more follow from
    the middle block, whose features describe texture and position more than semantics.
    """

    name: str
    revision: str
    width: int
    stride: int  # The patch size in pixels.
    prefix_token_count: int  # The class token, if any, and then any register tokens.
    side: int | None  # The fixed input size in pixels, or None if the size is dynamic.
    program: np.ndarray = field(repr=False)  # The bytes of the ONNX file.
    depths: int = 1

    def __post_init__(self) -> None:
        self.program = np.frombuffer(program := self.get_program_bytes(), np.uint8)
        # External data has the key "location". Importing onnx is slow, so look for that first.
        if b"location" in program:
            import onnx

            with _translate_onnx_errors():
                model = onnx.load_model_from_string(program)
            if _has_external_data(model):
                raise ValueError("its ONNX graph refers to external files")

    def get_program_bytes(self) -> bytes:
        """Return ``program``, if possible without a copy, which each session would retain."""
        base: object = self.program.base
        is_whole = isinstance(base, bytes) and len(base) == self.program.size
        return cast(bytes, base) if is_whole else self.program.tobytes()

    @cached_property
    def digest(self) -> str:
        """The hash of ``program``."""
        return xxh3_64_hexdigest(self.program.data)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backbone) and other.digest == self.digest

    def to_json(self) -> BackboneJSON:
        """Return every field except ``program``, under the keys that files store."""
        return {
            "name": self.name,
            "revision": self.revision,
            "width": self.width,
            "stride": self.stride,
            "tokens": self.prefix_token_count,
            "side": self.side,
            "depths": self.depths,
        }

    @classmethod
    def from_json(cls, saved: BackboneJSON, program: np.ndarray) -> Backbone:
        """Return the backbone that `to_json` described as ``saved``."""
        return cls(
            name=saved["name"],
            revision=saved["revision"],
            width=saved["width"],
            stride=saved["stride"],
            prefix_token_count=saved["tokens"],
            side=saved["side"],
            program=program,
            depths=saved.get("depths", 1),
        )

    def run(self, pixels: np.ndarray, threads: int = 1) -> np.ndarray:
        """Return float16 rows for HxWx3 ``pixels``: the class token (or mean), then the patches.

        There is no batch axis, because the images of a batch would share quantization scales.
        """
        (rows,) = self.compute_outputs(pixels, threads)[0]
        patches = rows[self.prefix_token_count :]
        token = rows[0] if self.prefix_token_count else patches.mean(axis=0)
        return to_float16(np.vstack([token, patches]))

    def compute_outputs(self, pixels: np.ndarray, threads: int = 1) -> list[np.ndarray]:
        """Return the outputs of ``program`` as they are."""
        with _translate_onnx_errors():
            with _session_lock:
                session = _create_session(self, *pixels.shape[:2], threads)
            return session.run(None, {INPUT_NAME: np.ascontiguousarray(pixels[None])})


def to_float16(array: np.ndarray) -> np.ndarray:
    """Convert ``array``, and saturate the values that would overflow."""
    max_value = np.finfo(np.float16).max
    return array.clip(-max_value, max_value).astype(np.float16)


def _has_external_data(message: Message) -> bool:
    """Return whether any tensor in a protobuf message, at any depth, is stored in another file."""
    return any(
        descriptor.name == "external_data"
        or any(map(_has_external_data, [value] if hasattr(value, "ListFields") else value))
        for descriptor, value in message.ListFields()
        if descriptor.message_type
    )


@contextmanager
def _translate_onnx_errors() -> Iterator[None]:
    """Raise `ValueError` for the errors of ONNX Runtime and protobuf, which share no base class."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The backbone's ONNX graph cannot run: {get_first_sentence(error)}"
        ) from error


@lru_cache(maxsize=MAX_SESSIONS)
def _create_session(backbone: Backbone, height: int, width: int, threads: int) -> InferenceSession:
    """Return a session specialized for one input size.

    Constant folding then removes the interpolation of position embeddings, a third of the time.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The arena would never return the memory of the weights that prepacking replaces.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_free_dimension_override_by_name(HEIGHT_AXIS, height)
    options.add_free_dimension_override_by_name(WIDTH_AXIS, width)
    return onnxruntime.InferenceSession(
        backbone.get_program_bytes(), options, providers=["CPUExecutionProvider"]
    )
