"""The frames of a video file at given times, through PyAV."""

from __future__ import annotations

import functools
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._os import limits
from ..._os.forks import collect_before_fork
from ..._util.optional import needs
from .folder import damaged
from .images import MAX_PIXELS

_MATROSKA = b"\x1a\x45\xdf\xa3"
_FIRST_BOXES = {b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip"}
_MOST_BOXES = 64  # that are checked: a file in fragments has thousands
_MOST_THREADS = 16  # of one decoder, each of which holds frames
_ROUNDING = 1e-3  # seconds: a timestamp in float32 may fall just before its key frame
_CODECS = "libdav1d,libaom-av1,av1,h264,hevc,mpeg4,vp8,vp9,mjpeg,ffv1,png"
_converters = threading.local()


def container_of(path: Path) -> str:
    """FFmpeg never gets to guess, since some of its formats are lists of other files or of URLs."""
    with path.open("rb") as file:
        head, size, end = file.read(8), os.fstat(file.fileno()).st_size, 0
        if head.startswith(_MATROSKA):
            return "matroska"
        if head[4:] not in _FIRST_BOXES:
            raise ValueError(f"{path} is no MP4 or Matroska video; download or encode it again")
        for _ in range(_MOST_BOXES):
            file.seek(end)
            short, kind, long = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
            end += long if short == 1 else short or size - end
            if end >= size:
                break
    if end > size and kind in _FIRST_BOXES:
        raise ValueError(f"{path} is cut short, at {size:,} of {end:,} bytes; download it again")
    return "mov"


class Video:
    """Its decoder's threads work ahead of the caller."""

    def __init__(self, path: Path) -> None:
        with needs(f"Reading {path}", "av"):
            import av

        self.path = path
        self._faults = functools.partial(damaged, path, av.FFmpegError, UnicodeError)
        options = {"codec_whitelist": _CODECS, "max_pixels": str(MAX_PIXELS)}
        with self._faults():
            self._file: Any = av.open(
                f"file:{path.absolute()}",
                format=container_of(path),
                options=options | {"protocol_whitelist": "file", "enable_drefs": "0"},
                metadata_errors="replace",
            )
        self._stream = stream = self._file.streams.best("video")
        codec = stream and stream.codec_context
        if not codec or codec.name not in _CODECS.split(",") or not stream.time_base:
            self.close()
            raise ValueError(f"{path} holds no video in AV1, H.264, HEVC or VP9; encode it again")
        self.shape = codec.height, codec.width, 3
        if not 0 < codec.height * codec.width <= MAX_PIXELS:
            self.close()
            raise ValueError(f"{path} is damaged, or passes the limit of {MAX_PIXELS:,} pixels")
        codec.options, codec.thread_type = options, "AUTO"
        codec.thread_count = min(limits.cores(), _MOST_THREADS)

    def close(self) -> None:
        self._file.close()
        vars(_converters).clear()
        collect_before_fork()  # PyAV's decoders and filters lie in cycles

    def frames_at(self, times: NDArray[np.float64], slack: float) -> Iterator[Any]:
        """The nearest frame to each of some rising times, which must be within `slack` seconds."""
        frames = self._frames(times[0] + min(slack, _ROUNDING), times[-1] + slack, 2 * slack)
        nearest: Any = next(frames, None)
        coming = next(frames, None)
        for time in times.tolist():
            while coming is not None and abs(coming.time - time) <= abs(nearest.time - time):
                nearest, coming = coming, next(frames, None)
            if nearest is None or abs(nearest.time - time) > slack:
                found = "" if nearest is None else f" (the nearest is at {nearest.time:.3f} s)"
                raise ValueError(
                    f"{self.path} has no frame at {time:.3f} s{found}, so it is cut short or is "
                    "not that of these rows; download it again, or choose other episodes="
                )
            yield nearest

    def _frames(self, first: float, last: float, step: float) -> Iterator[Any]:
        """From a key frame at or before `first`, until all up to `last` are out."""
        codec, last_stamp = self._stream.codec_context, float(last / self._stream.time_base)
        with self._faults():
            for packet in self._packets(first, step):
                stamp = packet.pts if packet.dts is None else packet.dts
                if stamp is None or stamp > last_stamp:
                    break
                yield from self._checked(packet.decode())
            yield from self._checked(codec.decode(None))

    def _packets(self, first: float, step: float) -> Iterator[Any]:
        """A seek goes by the times of decoding, which with B-frames precede those of showing."""
        base = self._stream.time_base
        for early in [0, step, 32 * step, first]:
            self._file.seek(min(int(max(first - early, 0) / base), 1 << 62), stream=self._stream)
            packets = self._file.demux(self._stream)
            key = next(packets)
            if key.pts is None or key.pts * base < first:
                break
        yield key
        yield from packets

    def _checked(self, frames: list[Any]) -> Iterator[Any]:
        for frame in frames:
            frame.time_base = self._stream.time_base
            if frame.is_corrupt or frame.pts is None:
                raise ValueError(f"{self.path} has a damaged frame; download it again")
            if (frame.height, frame.width, 3) != self.shape:
                raise ValueError(f"{self.path} changes the size of its frames")
            yield frame


def to_rgb(frame: Any, size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """By FFmpeg's filters, which heed the frame's colour space in every release of PyAV."""
    import av

    form = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1:"
        f"colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )
    with damaged("a video", av.FFmpegError):
        if (converter := vars(_converters).get(key := f"{form} {size}")) is None:
            converter = vars(_converters)[key] = _converter(av.filter.Graph(), form, size)
        graph, sinks = converter
        graph.vpush(frame)
        parts = [sink.pull().to_ndarray() for sink in sinks]
    return np.asarray(parts[0]) if size is None else np.stack(parts, -1)


def _converter(graph: Any, form: str, size: tuple[int, int] | None) -> tuple[Any, list[Any]]:
    """Each colour is resized alone, as by Pillow. Given RGB, FFmpeg would go back to YUV for it."""
    colours = graph.add("format", "rgb24" if size is None else "gbrp")
    graph.link_nodes(
        graph.add("buffer", form), graph.add("scale", "flags=bilinear:threads=1"), colours
    )
    ends = [colours]
    if size is not None:
        colours.link_to(planes := graph.add("extractplanes", "r+g+b"))
        options = f"{size[1]}:{size[0]}:flags=bilinear+accurate_rnd:threads=1"
        ends = [graph.add("scale", options) for _ in "rgb"]
        for number, end in enumerate(ends):
            planes.link_to(end, number)
    sinks = [graph.add("buffersink") for _ in ends]
    for end, sink in zip(ends, sinks, strict=True):
        end.link_to(sink)
    graph.configure()
    return graph, sinks
