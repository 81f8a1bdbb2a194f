"""Read and write video files with PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn._extras import import_extra
from vgcn.io.errors import UnsupportedImageError, check_image_size, translate_read_errors
from vgcn.storage.files import PathLike, write_atomically

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv")
# Playlist formats are excluded, because they make FFmpeg open other files and URLs.
ALLOWED_FORMATS = "mov,matroska,avi,mpeg,asf"
DURATION_TOLERANCE_SECONDS = 0.5  # A file can end this much before its declared duration.
OUTPUT_TICKS_PER_SECOND = 90_000


class Frame(NamedTuple):
    pixels: np.ndarray  # HxWx3 uint8 RGB, with the rotation applied.
    seconds: float  # The time since the first frame.


def is_video(path: PathLike) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: PathLike) -> Iterator[Frame]:
    """Decode a video. A truncated file raises `ValueError`, at the latest after its last frame."""
    av = import_extra("av", "video", "Video")
    with (
        translate_read_errors(str(path)),
        Path(path).open("rb") as file,
        av.open(file, container_options={"format_whitelist": ALLOWED_FORMATS}) as container,
    ):
        if not container.streams.video:
            raise UnsupportedImageError("it has no video stream. Pass a video file.")
        stream = container.streams.best("video")
        reformatter = av.video.reformatter.VideoReformatter()
        check_image_size(stream.codec_context.height, stream.codec_context.width)
        frame_count, end_time, start_time = 0, 0.0, None
        for packet in container.demux():
            if packet.is_corrupt:
                raise EOFError(f"a packet after frame {frame_count} is incomplete")
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_time = max(
                    end_time, float((timestamp + (packet.duration or 0)) * packet.time_base)
                )
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                time = (
                    frame_count / (stream.guessed_rate or 25) if frame.time is None else frame.time
                )
                start_time = time if start_time is None else start_time
                pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
                yield Frame(np.rot90(pixels, round(frame.rotation / 90)), float(time - start_time))
                frame_count += 1
        # FFmpeg scales the duration of a truncated AVI to the remaining data, so use its header.
        duration = (
            float(stream.frames * stream.time_base)
            if container.format.name == "avi"
            else (container.duration or 0) / av.time_base
        )
        if not frame_count or end_time < duration - DURATION_TOLERANCE_SECONDS:
            raise EOFError(f"it ends after {end_time:.1f} of {duration:.1f} seconds")


@contextmanager
def open_video_writer(path: PathLike) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that appends a frame to an H.264 MP4 file, which is written atomically."""
    av = import_extra("av", "video", "Video")
    with (
        write_atomically(path) as temporary_path,
        av.open(str(temporary_path), "w", format="mp4") as container,
    ):
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        codec = stream.codec_context
        stream.time_base = codec.time_base = time_base = Fraction(1, OUTPUT_TICKS_PER_SECOND)
        last_pts = -1

        def write_frame(frame: Frame) -> None:
            nonlocal last_pts
            if last_pts < 0:  # The codec requires an even height and width.
                codec.height, codec.width = (side + side % 2 for side in frame.pixels.shape[:2])
            av_frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(frame.pixels), format="rgb24"
            )
            last_pts = max(last_pts + 1, round(frame.seconds * OUTPUT_TICKS_PER_SECOND))
            av_frame.pts, av_frame.time_base = last_pts, time_base
            container.mux(stream.encode(av_frame))

        yield write_frame
        container.mux(stream.encode())
