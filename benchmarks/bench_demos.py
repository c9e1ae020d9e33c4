"""Demonstrations: what converting costs, and streaming sets many times the size of their memory budget."""

import itertools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.bare import bare_step_measure
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from pyrl.config.schema import format_bytes
from pyrl.data.batch import SampleSpec
from pyrl.data.buffer_config import BufferConfig, Recording
from pyrl.data.formats.scanning import scan
from pyrl.demos.convert import read_sources, replay
from pyrl.demos.merge import merge
from pyrl.demos.parts import demo_setup, parts_for
from pyrl.demos.prepare import spec_from_demos
from pyrl.demos.record import record_raw
from pyrl.sim.vec.setup import WorkerSetup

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
# The recorded episodes are converted over and over. Each process warms up on one.
RECORDED_EPISODES, TIMED_EPISODES = 2, 12
# The streaming budget, in episodes: about 30 MB.
BUDGET_EPISODES = 16
# Each round of a conversion starts simulator processes, which takes seconds.
MAX_CONVERSION_ROUNDS = 3
SAMPLES = SampleSpec()
BATCH = 64
# What counts as no growth.
FLAT = 1.15


def run(options: Options) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _conversion_rows(folder, min(options.rounds, MAX_CONVERSION_ROUNDS))
        # The budget is the size of one file, and hard links make a set of any size from it.
        ours = folder / "ours.h5"
        converted = folder / "converted.h5"
        merge(ours, [converted] * round(BUDGET_EPISODES / len(scan(converted).episodes)))
        budget = BufferConfig().window_bytes([ours], spec_from_demos([ours]), SAMPLES)
        sets = {times: _copies(ours, times) for times in (10, 100)}
        yield from _memory_rows(sets, budget)
        yield from (_waiting_row(files, budget) for files in sets.values())
        yield from _sampling_rows(sets, _copies(_with_automatic_chunks(ours), 10), budget, options.rounds)


def _conversion_rows(folder: Path, rounds: int) -> Iterable[Row]:
    same = partial(_seconds_a_converted_step, _record(folder, "pd_ee_delta_pose"), folder / "converted.h5")
    seconds = interleave(
        {"one": partial(same, 1), "bare": bare_step_measure(), "two": partial(same, 2)}, rounds
    )
    one, two, bare = seconds["one"], seconds["two"], seconds["bare"]
    detail = f"{milliseconds(one)} / {milliseconds(bare)}; episodes of about 98 steps, start-up aside"
    yield Row("Converted point-cloud step / bare state step", ratios(one, bare), at_most=3, detail=detail)
    detail = f"{milliseconds(one)} / {milliseconds(two)} a step"
    yield Row("Conversion speed, 2 processes / 1", ratios(one, two), at_least=1.8, detail=detail)
    other = _seconds_a_converted_step(_record(folder, "pd_joint_pos"), folder / "other.h5", 1, timed=2)
    detail = f"{milliseconds([other])}; a new controller has to be simulated in full"
    yield Row("The same step, also converting pd_joint_pos", [other / statistics.median(bare)], detail=detail)


def _record(folder: Path, control_mode: str) -> Path:
    path = folder / f"{control_mode}.h5"
    recording = Recording(num=RECORDED_EPISODES, hold_steps=HOLD_STEPS)
    record_raw(path, WorkerSetup({**ENV_CFG, "control_mode": control_mode}), recording, num_procs=2)
    return path


def _seconds_a_converted_step(
    source: Path, output: Path, num_procs: int, timed: int = TIMED_EPISODES
) -> float:
    """The work of `convert`, without the starting and ending of its processes."""
    file, setup = scan(source), demo_setup(WorkerSetup(ENV_CFG))
    entries = list(itertools.islice(itertools.cycle(file.episodes), num_procs + timed))
    sources = read_sources(file, entries, keep_failed=True, with_states=True)
    with parts_for(output, "benchmark") as parts:
        # With a total that is never reached, the processes last until the generator is closed.
        made = parts.make("Converting", setup, replay, sources, total=len(entries) + 1, num_procs=num_procs)
        with closing(made):
            list(itertools.islice(made, num_procs))
            started = time.perf_counter()
            list(itertools.islice(made, timed))
            parts.join("benchmark")
            seconds = time.perf_counter() - started
    return seconds / sum(episode.length for episode in scan(output).episodes[num_procs:])


def _copies(path: Path, count: int) -> list[Path]:
    links = [path.with_name(f"{path.stem}-{count}-{index}.h5") for index in range(count)]
    for link in links:
        if not link.exists():
            os.link(path, link)
    return links


def _memory_rows(sets: dict[int, list[Path]], budget: int) -> Iterable[Row]:
    # Fresh processes, whose heaps have no freed room for the window to hide in.
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        children = {times: stack.enter_context(ProcessPoolExecutor(1, context)) for times in sets}
        asked = {times: children[times].submit(_peak_growth, files, budget) for times, files in sets.items()}
        growths = {times: answer.result() for times, answer in asked.items()}
    for times, growth in growths.items():
        name = f"Demo buffer memory / budget, data {times} times the budget"
        detail = (
            f"{format_bytes(growth)} / {format_bytes(budget)}: peak resident memory, with index and batch"
        )
        yield Row(name, [growth / budget], at_most=1.2, detail=detail)
    yield Row("Demo buffer memory, ten times the demos / usual", [growths[100] / growths[10]], at_most=FLAT)


def _waiting_row(files: list[Path], budget: int) -> Row:
    waited, total, first_fill = _learn(files, budget)
    name = f"Learner's wait for demos, %, data {len(files)} times the budget"
    detail = f"{waited * 1000:.2g} ms of {total:.3g} s, after a first fill of {first_fill:.2g} s"
    return Row(name, [100 * waited / total], at_most=1, detail=detail)


def _peak_growth(files: list[Path], budget: int) -> int:
    def status(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    spec = spec_from_demos(files[:1])
    # A tiny stream first, so that the libraries' code is resident before the count begins.
    with closing(BufferConfig(capacity=4).open_stream(files[:1], spec, SAMPLES)) as stream:
        stream.sample(4)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with closing(BufferConfig(max_memory=budget).open_stream(files, spec, SAMPLES)) as stream:
        for _ in range(len(stream) // len(files) * 4 // BATCH):
            stream.sample(BATCH)
    return status("VmHWM") - before


def _learn(files: list[Path], budget: int) -> tuple[float, float, float]:
    """Train the full config's PointNet on demonstrations alone, which asks for them faster than DAPG does."""
    import torch

    from pyrl.networks.pointnet.model import PointNet

    network = PointNet(6, (64, 128, 512), feature_transform=[])
    optimizer = torch.optim.Adam(network.parameters())
    with closing(
        BufferConfig(max_memory=budget).open_stream(files, spec_from_demos(files), SAMPLES)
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


def _sampling_rows(
    sets: dict[int, list[Path]], automatic: list[Path], budget: int, rounds: int
) -> Iterable[Row]:
    with ExitStack() as stack:
        measures = {
            "our": _streamed_samples(stack, sets[10], budget),
            "tenfold": _streamed_samples(stack, sets[100], budget),
            "our, h5py": _random_samples(sets[10]),
            "ManiSkill2-Learn's": _streamed_samples(stack, automatic, budget),
            "ManiSkill2-Learn's, h5py": _random_samples(automatic),
        }
        seconds = interleave(measures, rounds)
    for label in ("our", "ManiSkill2-Learn's"):
        plain, streamed = seconds[f"{label}, h5py"], seconds[label]
        detail = f"{milliseconds(plain)} / {milliseconds(streamed)} a sample, refills included"
        name = f"Sampling speed / h5py's random reads, {label} gzip file"
        yield Row(name, ratios(plain, streamed), at_least=20, detail=detail)
    tenfold, usual = seconds["tenfold"], seconds["our"]
    detail = f"{milliseconds(tenfold)} / {milliseconds(usual)}"
    yield Row("Time per sample, ten times the demos / usual", ratios(tenfold, usual), None, FLAT, detail)


def _streamed_samples(stack: ExitStack, files: list[Path], budget: int) -> Callable[[], float]:
    """Seconds a sample over two refills. Nothing is read ahead, so no read escapes the clock."""
    memory = BufferConfig(max_memory=budget, synchronized=True)
    stream = stack.enter_context(closing(memory.open_stream(files, spec_from_demos(files), SAMPLES)))

    def sample_until_refill() -> int:
        count, waited = 0, stream.wait_seconds
        while stream.wait_seconds == waited:
            count += len(stream.sample(BATCH).actions)
        return count

    def measure() -> float:
        started = time.perf_counter()
        count = sample_until_refill() + sample_until_refill()
        return (time.perf_counter() - started) / count

    sample_until_refill()
    return measure


def _random_samples(files: list[Path]) -> Callable[[], float]:
    rng, file = np.random.default_rng(0), scan(files[0])
    names = ["actions", *(f"obs/{key}" for key in file.obs)]

    def measure() -> float:
        with h5py.File(files[0], "r") as handle:
            datasets = [[handle[episode.group][name] for name in names] for episode in file.episodes]
            started = time.perf_counter()
            for index in rng.integers(len(file.episodes), size=BATCH):
                step = rng.integers(file.episodes[index].length)
                for dataset in datasets[index]:
                    dataset[step]
            return (time.perf_counter() - started) / BATCH

    return measure
