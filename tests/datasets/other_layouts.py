"""Writes episodes as robot learning's projects do, and as tables of steps."""

import csv
import json

import numpy as np

from .layouts import flat, write_hdf5, write_npz


def write_zarr(path, arrays, ends, rows=4, version=2, codecs=None, zipped=False):
    """With zarr 2 or 3. `codecs` gives some of the arrays another than the default, Blosc."""
    import numcodecs
    import zarr

    is_old = zarr.__version__.startswith("2.")
    store = zarr.storage.ZipStore(str(path), mode="w") if zipped else str(path)
    root = zarr.open_group(store, mode="w", **({} if is_old else {"zarr_format": version}))
    arrays = {f"data/{name}": array for name, array in arrays.items()} | {"meta/episode_ends": ends}
    for name, array in arrays.items():
        array = np.asarray(array)
        form = {"shape": array.shape, "chunks": (rows, *array.shape[1:]), "dtype": array.dtype}
        codec = (codecs or {}).get(name.removeprefix("data/"), numcodecs.Blosc())
        if is_old:
            root.create_dataset(name, **form, compressor=codec)[:] = array
        else:
            form |= {"compressors": codec} if version == 2 else {}
            root.create_array(name, **form, config={"write_empty_chunks": True})[:] = array
    if zipped:
        store.close()
    return path


def ends_of(episodes):
    return np.cumsum([len(episode.action) for episode in episodes])


def diffusion_policy(path, episodes, **options):
    rows = flat(episodes, finals=False)
    arrays = {"joints": rows["observations"], "action": rows["actions"]}
    arrays |= {"reward": rows["rewards"], "terminated": rows["terminals"]}
    return write_zarr(path, arrays, ends_of(episodes), **options)


def maniskill(episodes):
    arrays = {}
    for number, episode in enumerate(episodes):
        parts = {"obs/joints": episode.obs, "actions": episode.action, "rewards": episode.reward}
        parts["terminated"] = episode.flag(episode.terminated)
        parts["truncated"] = episode.flag(not episode.terminated)
        arrays |= {f"traj_{number}/{name}": array for name, array in parts.items()}
    return arrays


def write_aloha(folder, episodes, more=lambda episode: {}):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        arrays = {"observations/qpos": episode.obs[:-1], "action": episode.action}
        arrays |= {"reward": episode.reward, "done": episode.flag(episode.terminated)}
        write_hdf5(folder / f"episode_{number}.hdf5", arrays | more(episode))
    return folder


def trajectories(episodes):
    import pyarrow as pa

    return pa.table(
        {
            "obs": [list(episode.obs) for episode in episodes],
            "acts": [list(episode.action) for episode in episodes],
            "infos": [["{}"] * len(episode.action) for episode in episodes],
            "terminal": [episode.terminated for episode in episodes],
            "rews": [episode.reward.astype(float) for episode in episodes],
        }
    )


def write_arrow_folder(folder, *tables):
    """As Hugging Face's `save_to_disk` does."""
    import pyarrow as pa

    folder.mkdir()
    names = [f"data-{n:05}-of-{len(tables):05}.arrow" for n in range(len(tables))]
    for name, table in zip(names, tables, strict=True):
        with (folder / name).open("wb") as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table, 5)
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    (folder / "dataset_info.json").write_text("{}")
    return folder


def renamed(episodes, finals=True):
    rows = flat(episodes)
    arrays = {"states": rows["observations"], "acts": rows["actions"], "rews": rows["rewards"]}
    arrays |= {"dones": rows["terminals"] | rows["timeouts"], "truncated": rows["timeouts"]}
    return arrays | ({"next_states": rows["next_observations"]} if finals else {})


def table_rows(episodes):
    """The header, and then a row for each step and for each final state."""
    width = episodes[0].obs.shape[1]
    yield ["episode", *(f"obs_{n}" for n in range(width)), "action_0", "reward", "terminated"]
    for number, episode in enumerate(episodes):
        flags = episode.flag(episode.terminated).tolist()
        steps = zip(episode.action[:, 0].tolist(), episode.reward.tolist(), flags, strict=True)
        for obs, step in zip(episode.obs.tolist(), [*steps, [None] * 3], strict=True):
            yield [number, *obs, *step]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_parquet(path, columns, **options):
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table(columns), path, **options)
    return path


def steps_in_parquet(path, episodes):
    arrays = {name: list(array) for name, array in renamed(episodes).items()}
    return write_parquet(path, arrays, row_group_size=25)


OTHER_WRITERS = {
    "zarr": lambda path, episodes: diffusion_policy(path, episodes, rows=40, zipped=True),
    "maniskill": lambda path, episodes: write_hdf5(path, maniskill(episodes)),
    "aloha": write_aloha,
    "imitation arrow": lambda path, episodes: write_arrow_folder(path, trajectories(episodes)),
    "flat": lambda path, episodes: write_npz(path, renamed(episodes)),
    "table csv": lambda path, episodes: write_csv(path, table_rows(episodes)),
    "table parquet": steps_in_parquet,
}
