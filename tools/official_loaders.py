"""Runs LeRobot's or TensorFlow Datasets' own code, in an environment that has it and need not have pyrl.

`check_official_loaders.py` and the data set benchmark call it. Results are saved as an .npz file.
"""

import os
import sys
import time

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", SVT_LOG="1", TF_CPP_MIN_LOG_LEVEL="3")


def read_lerobot(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/set", root=folder)
    rows = [dataset[index] for index in range(len(dataset))]
    columns = {key: np.stack([np.asarray(row[key]) for row in rows]) for key in rows[0]}
    for key in dataset.meta.camera_keys:
        columns[key] = np.rint(np.moveaxis(columns[key], 1, -1) * 255).astype(np.uint8)
    statistics = (dataset.meta.stats or {}).items()
    return columns | {f"stats/{key}/{name}": value for key, own in statistics for name, value in own.items()}


def write_lerobot(folder):
    """Three episodes, with LeRobot's default codec, which is AV1."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    names = ["height", "width", "channels"]
    features = {
        "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": names},
        "observation.images.wrist": {"dtype": "image", "shape": (64, 96, 3), "names": names},
        "observation.grid": {"dtype": "float32", "shape": (3, 2), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    dataset, rng = LeRobotDataset.create("local/set", 30, features, root=folder), np.random.default_rng(0)
    for number in range(3):
        for _ in range(7 + number):
            picture = np.tile(rng.integers(256, size=3, dtype=np.uint8), (64, 96, 1))
            frame = {
                k: rng.random(v["shape"], np.float32) if v["names"] is None else picture
                for k, v in features.items()
            }
            dataset.add_frame(frame | {"task": f"task {number % 2}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return read_lerobot(folder)


def time_lerobot(folder, obs_steps, action_steps):
    """For each count on standard input, prints the seconds that a window takes, and the video decoder."""
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata

    torch.set_num_threads(1)
    meta, rng = LeRobotDatasetMetadata("local/set", root=folder), np.random.default_rng(0)
    history = [step / meta.fps for step in range(1 - int(obs_steps), 1)]
    windows = {key: history for key in meta.features if key.startswith("observation.")}
    windows["action"] = [step / meta.fps for step in range(int(action_steps))]
    dataset = LeRobotDataset("local/set", root=folder, delta_timestamps=windows)
    for line in sys.stdin:
        indices, started = rng.integers(len(dataset), size=int(line)).tolist(), time.perf_counter()
        for index in indices:
            dataset[index]
        print((time.perf_counter() - started) / len(indices), dataset.video_backend, flush=True)


def read_rlds(folder):
    import tensorflow_datasets as tfds

    def leaves(nested, prefix=""):
        for key, value in nested.items():
            yield from (
                leaves(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
            )

    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = tfds.builder_from_directory(folder).as_dataset(split="train", read_config=in_order)
    rows = [
        {**dict(leaves(step)), "episode_index": number}
        for number, episode in enumerate(tfds.as_numpy(dataset))
        for step in episode["steps"]
    ]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {
        key: np.array([x.decode() if isinstance(x, bytes) else x for x in xs]) for key, xs in columns.items()
    }


def write_rlds(folder):
    """Three episodes, with each way in which TensorFlow Datasets stores an array."""
    import tensorflow_datasets as tfds

    kinds, rng = tfds.features, np.random.default_rng(0)
    observation = {
        "image": kinds.Image(shape=(32, 48, 3), encoding_format="jpeg"),
        "depth": kinds.Image(shape=(32, 48, 1), dtype=np.float32),
        "packed": kinds.Tensor(shape=(3, 2), dtype=np.float32, encoding=kinds.Encoding.ZLIB),
        "counts": kinds.Tensor(shape=(2,), dtype=np.int32),
    }
    step = {"observation": observation, "action": kinds.Tensor(shape=(2,), dtype=np.float64)}
    step |= {"language_instruction": kinds.Text(), "is_first": np.bool_, "is_last": np.bool_}

    def make_step(row, rows):
        seen = {
            key: (rng.random(kind.shape) * 200 - 100 * (key == "counts")) for key, kind in observation.items()
        }
        return {
            "observation": {key: value.astype(observation[key].np_dtype) for key, value in seen.items()},
            "action": rng.random(2) * (row < rows - 1),
            "language_instruction": f"task {rows}",
            "is_first": row == 0,
            "is_last": row == rows - 1,
        }

    episodes = [(rows, {"steps": [make_step(row, rows) for row in range(rows)]}) for rows in (4, 5, 6)]
    features = kinds.FeaturesDict({"steps": kinds.Dataset(step)})
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "theirs", "1.0.0", features, {"train": episodes}, data_dir=folder, disable_shuffling=True
    )
    return read_rlds(builder.data_dir)


if __name__ == "__main__":
    if sys.argv[1] == "time":
        time_lerobot(*sys.argv[2:])
    else:
        # Several jobs share one start, since the imports take longer than the work.
        jobs = {job.__name__: job for job in (read_lerobot, write_lerobot, read_rlds, write_rlds)}
        for name, folder, result in zip(*[iter(sys.argv[1:])] * 3, strict=True):
            np.savez(result, **jobs[name](folder))
