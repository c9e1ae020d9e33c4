"""Demonstrations: what converting costs, and streaming sets many times the size of their memory budget."""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.bare import bare_step_measure
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from pyrl.config.values import format_bytes
from pyrl.data.demo_files.scanning import scan
from pyrl.data.memory import Recording, ReplayMemory
from pyrl.demos.convert import read_sources, replay
from pyrl.demos.merge import merge
from pyrl.demos.parts import demo_setup, parts_for
from pyrl.demos.prepare import spec_from_demos
from pyrl.demos.record import record_raw
from pyrl.sim.worker import WorkerSetup

ENV_CFG = dict(
    env_name="PickCube-v0",
    obs_mode="pointcloud",
    control_mode="pd_ee_delta_pose",
    reward_mode="dense",
    obs_frame="ee",
    n_goal_points=50,
    camera_backend="embree",
)
# The scripted expert needs about 15 steps, and the episodes of the official PickCube set have 98.
HOLD_STEPS = 83
WARM_UP_EPISODES, TIMED_EPISODES = 2, 6
# Each round of a conversion starts simulator processes, which takes seconds.
MAX_CONVERSION_ROUNDS = 3
FIELDS = ("obs", "actions")
BATCH = 64


def run(options: Options) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _conversion_rows(folder, min(options.rounds, MAX_CONVERSION_ROUNDS))
        # The budget is the size of one file, and hard links make a set of any size from it.
        ours = folder / "ours.h5"
        merge(ours, [folder / "converted.h5"] * 2)
        budget = ReplayMemory().window_bytes([ours], spec_from_demos([ours]), FIELDS)
        for times in (10, 100):
            yield from _streaming_rows(_copies(ours, times), budget)
        for label, path in (("ManiSkill2-Learn's", _with_automatic_chunks(ours)), ("our", ours)):
            yield _sampling_row(label, _copies(path, 10), budget, options.rounds)


def _conversion_rows(folder: Path, rounds: int) -> Iterable[Row]:
    raw = {mode: _record(folder, mode) for mode in ("pd_ee_delta_pose", "pd_joint_pos")}
    same = partial(_seconds_a_converted_step, raw["pd_ee_delta_pose"], folder / "converted.h5")
    seconds = interleave(
        {"one": partial(same, 1), "bare": bare_step_measure(), "two": partial(same, 2)}, rounds
    )
    one, two, bare = seconds["one"], seconds["two"], seconds["bare"]
    detail = f"{milliseconds(one)} / {milliseconds(bare)}; episodes of about 98 steps, start-up aside"
    yield Row("Converted point-cloud step / bare state step", ratios(one, bare), at_most=3, detail=detail)
    detail = f"{milliseconds(one)} / {milliseconds(two)} a step"
    yield Row("Conversion speed, 2 processes / 1", ratios(one, two), at_least=1.8, detail=detail)
    other = _seconds_a_converted_step(raw["pd_joint_pos"], folder / "other.h5", 1)
    detail = f"{milliseconds([other])}; a new controller has to be simulated in full"
    yield Row("The same step, also converting pd_joint_pos", [other / statistics.median(bare)], detail=detail)


def _record(folder: Path, control_mode: str) -> Path:
    path = folder / f"{control_mode}.h5"
    recording = Recording(WARM_UP_EPISODES + TIMED_EPISODES, hold_steps=HOLD_STEPS)
    record_raw(path, WorkerSetup({**ENV_CFG, "control_mode": control_mode}), recording, num_procs=2)
    return path


def _seconds_a_converted_step(source: Path, output: Path, num_procs: int) -> float:
    """The work of `convert`, with the clock started once the simulators have warmed up."""
    file, setup = scan(source), demo_setup(WorkerSetup(ENV_CFG))
    sources = read_sources(file, list(file.episodes), keep_failed=True, with_states=True)
    with parts_for(output, "benchmark") as parts:
        progress = parts.make(
            "Converting", setup, replay, sources, total=len(file.episodes), num_procs=num_procs
        )
        for _ in range(WARM_UP_EPISODES):
            next(progress)
        started = time.perf_counter()
        for _ in progress:
            pass
        parts.join("benchmark")
        seconds = time.perf_counter() - started
    return seconds / sum(episode.length for episode in scan(output).episodes[WARM_UP_EPISODES:])


def _copies(path: Path, count: int) -> list[Path]:
    links = [path.with_name(f"{path.stem}-{count}-{index}.h5") for index in range(count)]
    for link in links:
        if not link.exists():
            os.link(path, link)
    return links


def _streaming_rows(files: list[Path], budget: int) -> Iterable[Row]:
    data = f"data {len(files)} times the budget"
    # A fresh process, whose heap has no freed room for the window to hide in.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        growth = child.submit(_peak_growth, files, budget).result()
    detail = f"{format_bytes(growth)} / {format_bytes(budget)}: peak resident memory, with index and batch"
    yield Row(f"Demo buffer memory / budget, {data}", [growth / budget], at_most=1.2, detail=detail)
    waited, total, first_fill = _learn(files, budget)
    detail = f"{waited * 1000:.2g} ms of {total:.3g} s, after a first fill of {first_fill:.2g} s"
    yield Row(f"Learner's wait for demos, %, {data}", [100 * waited / total], at_most=1, detail=detail)


def _peak_growth(files: list[Path], budget: int) -> int:
    def status(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    spec = spec_from_demos(files[:1])
    # A tiny stream first, so that the libraries' code is resident before the count begins.
    with closing(ReplayMemory(capacity=4).open_stream(files[:1], spec, FIELDS)) as stream:
        stream.sample(4)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with closing(ReplayMemory(max_memory=budget).open_stream(files, spec, FIELDS)) as stream:
        for _ in range(len(stream) // len(files) * 10 // BATCH):
            stream.sample(BATCH)
    return status("VmHWM") - before


def _learn(files: list[Path], budget: int) -> tuple[float, float, float]:
    """Train the full recipe's PointNet on demonstrations alone, which asks for them faster than DAPG does."""
    import torch

    from pyrl.networks.pointnet import PointNet

    network = PointNet(6, (64, 128, 512), feature_transform=[])
    optimizer = torch.optim.Adam(network.parameters())
    with closing(
        ReplayMemory(max_memory=budget).open_stream(files, spec_from_demos(files), FIELDS)
    ) as stream:
        stream.sample(1)
        first_fill, started = stream.wait_seconds, time.perf_counter()
        # Far enough to change blocks twice.
        for _ in range(len(stream) // len(files) // BATCH + 2):
            batch = stream.sample(BATCH)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(batch.obs)[:, :7], batch.actions).backward()
            optimizer.step()
        return stream.wait_seconds - first_fill, time.perf_counter() - started, first_fill


def _with_automatic_chunks(source: Path) -> Path:
    """The same steps as ManiSkill2-Learn writes them: gzip level 5, h5py's own chunks, colours as floats."""
    path = source.with_name("automatic.h5")
    with h5py.File(source, "r") as ours, h5py.File(path, "w") as theirs:
        for name, episode in ours.items():
            for key in ["actions", "episode_dones", *(f"obs/{key}" for key in episode["obs"])]:
                values = episode[key][()]
                values = values / np.float32(255) if key == "obs/rgb" else values
                theirs.create_dataset(f"{name}/{key}", data=values, compression=5)
    return path


def _sampling_row(label: str, files: list[Path], budget: int, rounds: int) -> Row:
    rows = scan(files[0]).steps
    with closing(
        ReplayMemory(max_memory=budget).open_stream(files, spec_from_demos(files), FIELDS)
    ) as stream:

        def streamed() -> None:
            for _ in range(rows // BATCH):
                stream.sample(BATCH)

        # One block is read ahead while the other side runs, so only the second window's worth is timed.
        measures = {
            "stream": lambda: timed(streamed)() / (rows // BATCH * BATCH),
            "h5py": _random_rows(files),
        }
        seconds = interleave(measures, rounds)
    detail = f"{milliseconds(seconds['h5py'])} / {milliseconds(seconds['stream'])} a row, refills included"
    name = f"Sampling speed / h5py's random rows, {label} gzip file"
    return Row(name, ratios(seconds["h5py"], seconds["stream"]), at_least=20, detail=detail)


def _random_rows(files: list[Path]) -> Callable[[], float]:
    rng, file = np.random.default_rng(0), scan(files[0])
    names = ["actions", *(f"obs/{key}" for key in file.obs)]

    def measure() -> float:
        with h5py.File(files[0], "r") as handle:
            started = time.perf_counter()
            for index in rng.integers(len(file.episodes), size=BATCH):
                episode = file.episodes[index]
                group, step = handle[episode.group], rng.integers(episode.length)
                for name in names:
                    group[name][step]
            return (time.perf_counter() - started) / BATCH

    return measure
