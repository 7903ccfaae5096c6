"""The numbered files of a LeRobot dataset, each of which holds whole episodes."""

from __future__ import annotations

import abc
import json
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._os.forks import collect_before_fork
from ..._util.optional import needs
from .columns import Column

FILES_A_FOLDER, DATA_MB, VIDEO_MB = 1000, 100, 200
NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_GROUP_BYTES = 32 << 20
_ENCODER = "libx264"
# With a key frame in every two, as LeRobot has, any frame is quick to reach.
_ENCODING = {"g": "2", "bf": "0", "crf": "20", "preset": "veryfast"}


def require_libraries() -> None:
    with needs("Writing a LeRobot dataset", "pyarrow", "av"):
        import av  # noqa: F401
        import pyarrow.parquet  # noqa: F401


class _Series(abc.ABC):
    def __init__(self, root: Path, folder: str, suffix: str, megabytes: float) -> None:
        self._root, self._folder, self._suffix = root, folder, suffix
        self._most_bytes, self._number = megabytes * 2**20, -1
        self._path: Path | None = None

    def start_episode(self) -> dict[str, Any]:
        """Where it will lie, as `meta/episodes` says that."""
        if self._path is None or (
            self._path.exists() and self._path.stat().st_size >= self._most_bytes
        ):
            self.finish()
            self._number += 1
            name = NUMBERED.format(**self._place()) + self._suffix
            self._path = self._root / self._folder / name
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._open(self._path)
        return {f"{self._folder}/{name}": number for name, number in self._place().items()}

    def _place(self) -> dict[str, int]:
        chunk, file = divmod(self._number, FILES_A_FOLDER)
        return {"chunk_index": chunk, "file_index": file}

    @abc.abstractmethod
    def _open(self, path: Path) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Write out what is held back, and close the file."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Tables(_Series):
    def __init__(self, root: Path, folder: str) -> None:
        super().__init__(root, folder, ".parquet", DATA_MB)
        self._file: Any = None
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def _open(self, path: Path) -> None:
        import pyarrow

        self._file = pyarrow.OSFile(str(path), "wb")  # so that no name is taken for a URL

    def write(self, columns: dict[str, Any]) -> None:
        import pyarrow

        self._waiting.append(table := pyarrow.table(columns))
        self._waiting_bytes += table.nbytes
        if self._waiting_bytes > _GROUP_BYTES:
            self.end_group()

    def end_group(self) -> None:
        import pyarrow.parquet

        if self._waiting:
            table, self._waiting, self._waiting_bytes = pyarrow.concat_tables(self._waiting), [], 0
            self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema)
            self._writer.write_table(table)

    def finish(self) -> None:
        self.end_group()
        self.close()

    def close(self) -> None:
        writer, file, self._writer, self._file = self._writer, self._file, None, None
        if file is not None:
            with file:
                if writer is not None:
                    writer.close()


class Videos(_Series):
    def __init__(self, root: Path, key: str, shape: tuple[int, ...], fps: Fraction) -> None:
        import av

        if _ENCODER not in av.codecs_available:
            raise ValueError("this build of PyAV cannot write H.264; pass videos=False")
        super().__init__(root, f"videos/{key}", ".mp4", VIDEO_MB)
        self._height, self._width, self._fps = shape[0], shape[1], fps
        self._pixels = "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"
        self._converter = av.video.reformatter.VideoReformatter()
        self._file: Any = None
        self._frames = self._first = 0

    def info(self, fps: float) -> dict[str, Any]:
        return {
            "video.height": self._height,
            "video.width": self._width,
            "video.codec": "h264",
            "video.pix_fmt": self._pixels,
            "video.fps": fps,
            "video.channels": 3,
            "has_audio": False,
            "is_depth_map": False,
        }

    def _open(self, path: Path) -> None:
        import av

        self._file = av.open(f"file:{path.absolute()}", "w", format="mp4")
        self._stream = stream = self._file.add_stream(_ENCODER, self._fps, dict(_ENCODING))
        stream.height, stream.width, stream.pix_fmt = self._height, self._width, self._pixels
        stream.thread_type, self._frames = "AUTO", 0

    def start_clip(self, length: int) -> dict[str, Any]:
        place, self._first = self.start_episode(), self._frames
        ends = {"from": self._first, "to": self._first + length}
        return place | {
            f"{self._folder}/{end}_timestamp": float(frame / self._fps)
            for end, frame in ends.items()
        }

    def write(self, images: NDArray[np.uint8]) -> None:
        import av

        for image in images:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame = self._converter.reformat(frame, format=self._pixels)
            frame.pts, frame.time_base = self._frames, 1 / self._fps
            if self._frames == self._first:  # so that an episode can be cut out as it is
                frame.pict_type = av.video.frame.PictureType.I
            self._file.mux(self._stream.encode(frame))
            self._frames += 1

    def finish(self) -> None:
        if self._file is not None:
            self._file.mux(self._stream.encode(None))
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            collect_before_fork()  # PyAV's encoders lie in cycles
            file.close()


def to_arrow(column: Column, rows: NDArray[Any]) -> Any:
    import pyarrow

    if column.kind == "image":
        kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        return pyarrow.array([{"bytes": png} for png in _pngs(rows)], kind)
    values = pyarrow.array(rows.ravel(), pyarrow.string() if column.kind == "string" else None)
    for size in () if column.shape == (1,) else column.shape[::-1]:
        starts = np.arange(0, len(values) + 1, size, dtype=np.int32)
        values = pyarrow.ListArray.from_arrays(starts, values)
    return values


def _pngs(images: NDArray[np.uint8]) -> list[bytes]:
    import av

    is_grey = images.shape[-1] == 1
    codec: Any = av.CodecContext.create("png", "w")
    codec.height, codec.width = images.shape[1:3]
    codec.pix_fmt, codec.options = "gray" if is_grey else "rgb24", {"pred": "paeth"}
    arrays = map(np.ascontiguousarray, images[..., 0] if is_grey else images)
    frames = [av.VideoFrame.from_ndarray(array, codec.pix_fmt) for array in arrays]
    return [bytes(packet) for frame in [*frames, None] for packet in codec.encode(frame)]


def write_tasks(path: Path, tasks: list[str]) -> None:
    """LeRobot reads it with pandas, and expects the texts as the index."""
    import pyarrow.parquet

    kinds = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype}
        for name, kind, dtype in kinds
    ]
    about = {"index_columns": ["task"], "columns": [each | {"metadata": None} for each in columns]}
    table = pyarrow.table(
        {"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(about)}
    )
    with pyarrow.OSFile(str(path), "wb") as file:
        pyarrow.parquet.write_table(table, file)
