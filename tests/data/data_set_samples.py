"""Small data sets, written by each format's description and with none of pyrl's exporters.

Step t of episode n has the state (n, t), the action (100 n + t, -t), and a picture of one colour.
"""

import io
import json
import subprocess

import imageio_ffmpeg
import numpy as np
from PIL import Image

from pyrl.data.data_sets.data_set import Selection
from pyrl.data.data_sets.tfrecord import encode_example, write_record
from pyrl.data.formats.reading import read_episodes
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.importing import import_data_set, open_source
from pyrl.spaces import EnvSpec, describe_obs

LENGTHS = (4, 6, 5)
FPS = 10
CAMERA = "observation.images.front"
TASKS = ("open the drawer", "schließe die Tür")


def states(number, steps):
    return np.float32([[number, step] for step in range(steps)])


def actions(number, steps):
    return np.float32([[100 * number + step, -step] for step in range(steps)])


def pictures(number, steps, size=(32, 48)):
    colours = np.uint8([[40 + 60 * number, 30 + 25 * step, 200] for step in range(steps)])
    return np.broadcast_to(colours[:, None, None], (steps, *size, 3)).copy()


def encoded(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = document if path.suffix == ".jsonl" else [document]
    path.write_text("".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines), encoding="utf-8")


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    write_json(path, document)


def write_video(path, frames, codec="libx264"):
    path.parent.mkdir(parents=True, exist_ok=True)
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    options = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {size} -r {FPS} -i - -c:v {codec} -crf 8 -g 3"
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), "-pix_fmt", "yuv420p", str(path)]
    subprocess.run(command, input=frames.tobytes(), check=True)


def write_lerobot(folder, version="v3.0", camera="video", codec="libx264"):
    """Episode 1 ends in success, and changes its task at step 3. In version 3, it shares files with 0."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(name, table, **options):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / name, **options)

    tables, starts = [], np.cumsum([0, *LENGTHS]).tolist()
    for number, steps in enumerate(LENGTHS):
        frames, is_last = np.arange(steps), np.arange(steps) == steps - 1
        columns = {
            "observation.state": list(states(number, steps)),
            "action": list(actions(number, steps)),
            "next.reward": frames.astype(np.float32),
            "next.done": is_last & (number == 1),
            "next.success": is_last & (number == 1),
            "timestamp": (frames / FPS).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(steps, number),
            "index": starts[number] + frames,
            "task_index": (frames >= 3) * int(number == 1),
        }
        if camera == "image":
            columns[CAMERA] = [{"bytes": encoded(each), "path": None} for each in pictures(number, steps)]
        tables.append(pa.table(columns))
    features = {name: {"dtype": "float32", "shape": [2]} for name in ("observation.state", "action")}
    scalars = {"next.reward": "float32", "next.done": "bool", "next.success": "bool", "timestamp": "float32"}
    scalars |= dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
    features |= {name: {"dtype": dtype, "shape": [1]} for name, dtype in scalars.items()}
    if camera:
        features[CAMERA] = {"dtype": camera, "shape": [32, 48, 3], "names": ["height", "width", "channels"]}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    info |= {"total_episodes": 3, "total_frames": starts[-1], "total_tasks": 2}
    info |= {"splits": {"train": "0:2", "val": "2:3"}}
    listed = [
        {"episode_index": n, "tasks": TASKS[: 1 + (n == 1)], "length": t} for n, t in enumerate(LENGTHS)
    ]
    if version == "v3.0":
        place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {"data_path": f"data/{place}.parquet", "video_path": f"videos/{{video_key}}/{place}.mp4"}
        for file, numbers in enumerate([(0, 1), (2,)]):
            name = place.format(chunk_index=0, file_index=file)
            write(f"data/{name}.parquet", pa.concat_tables(tables[n] for n in numbers), row_group_size=3)
            for n in numbers:
                first, end = (starts[each] - starts[numbers[0]] for each in (n, n + 1))
                listed[n] |= {"data/chunk_index": 0, "data/file_index": file}
                listed[n] |= {"dataset_from_index": starts[n], "dataset_to_index": starts[n + 1]}
                video = dict(
                    chunk_index=0, file_index=file, from_timestamp=first / FPS, to_timestamp=end / FPS
                )
                listed[n] |= {
                    f"videos/{CAMERA}/{key}": value for key, value in video.items() if camera == "video"
                }
            write(f"meta/episodes/{name}.parquet", pa.Table.from_pylist([listed[n] for n in numbers]))
            if camera == "video":
                frames = np.concatenate([pictures(n, LENGTHS[n]) for n in numbers])
                write_video(folder / f"videos/{CAMERA}/{name}.mp4", frames, codec)
        index = {
            "name": None,
            "field_name": "__index_level_0__",
            "pandas_type": "unicode",
            "numpy_type": "object",
        }
        pandas = {"index_columns": ["__index_level_0__"], "columns": [index | {"metadata": None}]}
        tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
        write("meta/tasks.parquet", tasks.replace_schema_metadata({"pandas": json.dumps(pandas)}))
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for n, table in enumerate(tables):
            fields = dict(episode_chunk=n // 2, episode_index=n, video_key=CAMERA)
            write(info["data_path"].format(**fields), table)
            if camera == "video":
                write_video(folder / info["video_path"].format(**fields), pictures(n, LENGTHS[n]), codec)
        write_json(folder / "meta/episodes.jsonl", listed)
        write_json(folder / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate(TASKS)])
    write_json(folder / "meta/info.json", info)
    return folder


def write_rlds(folder, splits=("train",), last_reward=0.0):
    """An episode has one step more than `LENGTHS`. Episode 1 ends in success. The action is in two parts."""

    def tensor(dtype, *shape, kind="tensor"):
        return {kind: {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}

    def nested(**features):
        return {"featuresDict": {"features": features}}

    observation = nested(state=tensor("float32", 2), image=tensor("uint8", 32, 48, 3, kind="image"))
    step = nested(
        observation=observation,
        action=nested(arm=tensor("float32", 1), gripper=tensor("int32")),
        reward=tensor("float32"),
        language_instruction={"text": {}},
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool")),
    )
    features = nested(steps={"sequence": {"feature": step}}, episode_metadata=nested(success=tensor("bool")))
    write_json(folder / "features.json", features)
    listed = [{"name": name, "shardLengths": ["2", "1"]} for name in ("train", "test", "val")]
    write_json(folder / "dataset_info.json", {"name": "toy", "version": "1.0.0", "splits": listed})
    records = []
    for number, steps in enumerate(LENGTHS):
        rows = np.arange(steps + 1)
        taken = actions(number, steps + 1) * (rows < steps)[:, None]
        example = {
            "steps/observation/state": states(number, steps + 1),
            "steps/observation/image": list(map(encoded, pictures(number, steps + 1))),
            "steps/action/arm": taken[:, 0],
            "steps/action/gripper": taken[:, 1].astype(np.int64),
            "steps/reward": np.where(rows < steps, rows, last_reward),
            "steps/language_instruction": [TASKS[int(number == 1 and row >= 3)].encode() for row in rows],
            "steps/is_first": rows == 0,
            "steps/is_last": rows == steps,
            "steps/is_terminal": (rows == steps) & (number == 1),
            "episode_metadata/success": np.array([number == 1]),
        }
        write_record(record := folder / "record", encode_example(example))
        records.append(record.read_bytes())
        record.unlink()
    for split in splits:
        for number, content in enumerate([records[0] + records[1], records[2]]):
            (folder / f"toy-{split}.tfrecord-{number:05d}-of-00002").write_bytes(content)
    return folder


def write_calvin(folder, first=358482):
    """Validation holds only the first episode. Steps between episodes belong to none."""
    for split, lengths in {"training": LENGTHS, "validation": LENGTHS[:1]}.items():
        (folder / split).mkdir(parents=True)
        ends, start = [], first
        for number, steps in enumerate(lengths):
            columns = {
                "robot_obs": states(number, steps).astype(np.float64),
                "rgb_static": pictures(number, steps),
            }
            columns |= {"actions": actions(number, steps), "rel_actions": actions(number, steps) / 1000}
            for step in range(steps):
                arrays = {name: values[step] for name, values in columns.items()}
                np.savez_compressed(folder / split / f"episode_{start + step:07d}.npz", **arrays)
            ends.append([start, start + steps - 1])
            start += steps + 7
        np.save(folder / split / "ep_start_end_ids.npy", np.array(ends))
    return folder


def write_zarr(path, more=(), **options):
    """With the zarr package. A path that ends in .zip makes a zip file."""
    import zarr

    store = zarr.ZipStore(str(path), mode="w") if path.suffix == ".zip" else zarr.DirectoryStore(str(path))
    root = zarr.group(store)
    for name, make in {"state": states, "action": actions, "img": pictures}.items():
        values = np.concatenate([make(number, steps) for number, steps in enumerate(LENGTHS)])
        chunks = (4, *(size // 2 + 1 for size in values.shape[1:]))
        root.array(f"data/{name}", values.astype(np.float32), chunks=chunks, **options)
    for name, (values, own) in dict(more).items():
        root.array(f"data/{name}", values, **own)
    root.array("meta/episode_ends", np.cumsum(LENGTHS))
    store.close()
    return path


def write_varied(path):
    """One of pyrl's own files, with every kind of entry that an env gives."""
    rng, episodes = np.random.default_rng(0), []
    for number, steps in enumerate(LENGTHS):
        rows, both = steps + 1, [pictures(number, steps + 1), pictures(2 - number, steps + 1)]
        obs = {
            "rgb": np.moveaxis(np.concatenate(both, -1), -1, 1),
            "depth": rng.random((rows, 2, 32, 48)).astype(np.float16),
            "odd": pictures(number, rows, (33, 35)),
            "colours": rng.integers(256, size=(rows, 5, 3), dtype=np.uint8),
            "agent/qpos": rng.normal(size=(rows, 3)).astype(np.float32),
            "actions": rng.random((rows, 3), np.float32),
            "reward": rng.random((rows, 1), np.float32),
            "count": rng.integers(-(2**40), 2**40, size=rows),
            "seg": rng.random((rows, 5, 2)) < 0.5,
        }
        # Episode 1 succeeds, and goes on for two steps. Episode 2 meets the time limit.
        dones = np.arange(steps) >= [steps - 1, steps - 3, steps][number]
        episode = Episode(
            obs,
            actions(number, steps),
            rng.random(steps, np.float32),
            dones,
            dones & (number == 1),
            states=rng.random((rows, 4)),
            executed_actions=actions(number, steps) + 0.5,
            seed=7 + number,
            reset_options={"model_id": str(number)},
            instructions=[{}, {0: TASKS[0], 3: TASKS[1]}, {0: TASKS[1]}][number],
        )
        episodes.append(episode)
    entries = describe_obs({key: values[0] for key, values in obs.items()})
    write_demos(
        path, EnvSpec(entries, (-500.0,) * 2, (400.0,) * 2, identity={"env_name": "Varied-v0"}), episodes
    )
    return path


def imported(source, output, num_procs=1, **selection):
    import_data_set(open_source(source, Selection(**selection)), output, num_procs)
    return list(read_episodes(scan(output)))
