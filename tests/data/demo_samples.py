"""Small demonstration files in each layout, whose every row says where it came from."""

import json
from contextlib import closing

import h5py
import numpy as np

from pyrl.data.batch import TRANSITION_FIELDS, SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.prepare import prepare_demos, spec_from_demos
from pyrl.spaces import ArraySpec, EnvSpec

CLONING = SampleSpec()
TRANSITIONS = SampleSpec(TRANSITION_FIELDS)
IDENTITY = dict(env_name="Count-v0", control_mode="fast", obs_mode="state", reward_mode="dense")


def counting_spec(width=2, **identity):
    return EnvSpec(
        {"state": ArraySpec((width,), "float32")}, (-1.0,), (1.0,), identity={**IDENTITY, **identity}
    )


def counting_episode(number, length, width=2):
    """Step t has the state (number, t, 0, ...), the action 1000 * number + t, and the reward t."""
    steps = np.arange(length)
    state = np.zeros((length + 1, width), np.float32)
    state[:, 0], state[:, 1] = number, np.arange(length + 1)
    actions, last = (1000.0 * number + steps[:, None]).astype(np.float32), steps == length - 1
    return Episode({"state": state}, actions, steps, last, last, seed=number)


def write_ours(path, lengths, first=0, width=2, **identity):
    episodes = (counting_episode(first + n, length, width) for n, length in enumerate(lengths))
    write_demos(path, counting_spec(width, **identity), episodes)
    return path


def write_arrays(path, arrays):
    """None makes an empty group."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_group(name) if values is None else file.create_dataset(name, data=values)
    return path


def write_recording(path, numbers=(0, 1), steps=3, more=(), success=True):
    """ManiSkill2's layout. `more` adds arrays to each episode."""
    arrays, listed = {}, []
    for number in numbers:
        columns = {
            "actions": counting_episode(number, steps).actions,
            "success": (np.arange(steps) == steps - 1) & success,
            "env_states": np.zeros((steps + 1, 4), np.float32),
            **dict(more),
        }
        arrays |= {f"traj_{number}/{name}": values for name, values in columns.items()}
        listed.append(
            dict(episode_id=number, episode_seed=50 + number, control_mode="fast", elapsed_steps=steps)
            | dict(reset_kwargs={"seed": 50 + number}, info={"success": success})
        )
    write_arrays(path, arrays)
    document = {"env_info": {"env_id": "Count-v0", "env_kwargs": {}}, "episodes": listed}
    path.with_suffix(".json").write_text(json.dumps(document, indent=2))
    return path


def write_robomimic(path, numbers=(0, 2, 10), steps=4):
    arrays = {"mask/train": np.array([b"demo_0"])}
    for number in numbers:
        episode = counting_episode(number, steps)
        state = episode.obs["state"].astype(np.float64)
        columns = {"actions": episode.actions.astype(np.float64), "states": np.zeros((steps, 9))}
        columns |= {"rewards": episode.rewards.astype(np.float64), "dones": episode.dones.astype(np.int64)}
        for head, rows in (("obs", state[:-1]), ("next_obs", state[1:])):
            columns |= {f"{head}/object": rows, f"{head}/robot0_eef_pos": -rows}
        arrays |= {f"data/demo_{number}/{name}": values for name, values in columns.items()}
    with h5py.File(write_arrays(path, arrays), "r+") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})
    return path


def edit_sidecar(path, change):
    document = json.loads(path.with_suffix(".json").read_text())
    change(document)
    path.with_suffix(".json").write_text(json.dumps(document))


def prepare(names, spec=None, fields=CLONING, **keys):
    memory = BufferConfig(buffer_filenames=names if isinstance(names, list) else str(names), **keys)
    return prepare_demos(memory, None, spec, fields, key="demos", num_procs=1)


def open_stream(paths, fields=CLONING, seed=0, rank=0, world_size=1, **keys):
    spec = spec_from_demos(paths, keys.get("keys_map"))
    stream = BufferConfig(**keys).open_stream(
        paths, spec, fields, seed=seed, rank=rank, world_size=world_size
    )
    return closing(stream)


def in_order(path, fields=CLONING, **keys):
    """Every transition of a file, as training is given it."""
    with open_stream([path], fields, sampling_cfg=dict(no_random=True), **keys) as stream:
        return stream.sample(len(stream))


def labels(batch):
    return batch.actions[:, 0].int().tolist()
