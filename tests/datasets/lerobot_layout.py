"""Writes episodes as LeRobot does, with pyarrow and PyAV alone."""

import io
import json

import numpy as np

FPS, CAMERA, STATE = 10, "observation.images.top", "observation.state"
PATHS = {
    2: {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    },
    3: {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
_ENCODERS = {
    "libsvtav1": {"g": "2", "preset": "12"},
    "libx264": {"g": "7", "bf": "3", "b_strategy": "0", "sc_threshold": "0"},
}


def picture(row):
    """No two rows have the same, even after compression."""
    bits = np.unpackbits(np.uint16([row]).view("u1")).reshape(4, 4, 1)
    return np.uint8(bits * [150, 90, 30] + [40, 60, 120]).repeat(16, 0).repeat(24, 1)


def png(image):
    from PIL import Image

    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def write_video(path, images, codec="libx264", format="mp4", **settings):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format, options={"movflags": "faststart"}) as file:
        stream = file.add_stream(codec, FPS, options=_ENCODERS[codec])
        stream.height, stream.width = images[0].shape[:2]
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for image in images:
            is_flat = image.ndim == 2  # the planes of YUV, one below the other
            frame = av.VideoFrame.from_ndarray(image, "yuv420p" if is_flat else "rgb24")
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_parquet(path, rows, **options):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(rows), path, **options)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def _columns(episode, number, start, camera):
    count = len(episode.action)
    columns = {STATE: episode.obs[:-1], "action": episode.action}
    columns |= {"next.reward": episode.reward, "next.done": episode.flag(episode.terminated)}
    columns |= {"timestamp": np.float32(np.arange(count) / FPS), "index": start + np.arange(count)}
    columns |= {"episode_index": np.full(count, number), "task_index": np.full(count, number % 2)}
    if camera == "png":
        columns[CAMERA] = [png(picture(row)) for row in columns["index"]]
    return columns


def write_lerobot(root, episodes, version="v3.0", camera=None, change=dict, per_file=3):
    """`camera` is "png" or an encoder, and `change` gets each episode's columns."""
    major, is_video = int(version[1]), camera not in (None, "png")
    (root / "meta").mkdir(parents=True)
    records, files, frames, start = [], {}, {}, 0
    for number, episode in enumerate(episodes):
        count, columns = len(episode.action), change(_columns(episode, number, start, camera))
        place = {"chunk_index": 0, "file_index": number // per_file}
        names = place | {"episode_index": number, "episode_chunk": number // 2, "video_key": CAMERA}
        data, video = (template.format(**names) for template in PATHS[major].values())
        for key, column in columns.items():
            files.setdefault(data, {}).setdefault(key, []).extend(column)
        before = len(frames.setdefault(video, []))
        frames[video] += [picture(start + row) for row in range(count * is_video)]
        span = {"from_timestamp": before / FPS, "to_timestamp": (before + count) / FPS}
        record = {"episode_index": number, "length": count}
        if major == 3:
            record |= {f"data/{key}": value for key, value in place.items()}
            record |= {f"videos/{CAMERA}/{key}": value for key, value in (place | span).items()}
        records.append(record)
        start += count
    for name, rows in files.items():
        write_parquet(root / name, rows, row_group_size=7 if start < 100 else None)
    for name, images in frames.items() if is_video else []:
        write_video(root / name, images, camera)
    tasks = ["pick it up", "=posez-le là"]
    if major == 3:
        rows = {key: [record[key] for record in records] for key in records[0]}
        write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", rows)
        tasks = {"task_index": [1, 0], "__index_level_0__": tasks[::-1]}
        write_parquet(root / "meta/tasks.parquet", tasks)
    else:
        write_lines(root / "meta/episodes.jsonl", records)
        write_lines(
            root / "meta/tasks.jsonl", [{"task_index": n, "task": tasks[n]} for n in [0, 1]]
        )
    features = {key: {"dtype": "float32"} for key in columns}
    features |= {CAMERA: {"dtype": "video" if is_video else "image"}} if camera else {}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    info |= {"total_episodes": len(episodes), **PATHS[major]}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
