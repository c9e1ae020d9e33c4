"""Other tools' data sets: importing them, and streaming the result, on CALVIN-sized steps and on video.

The comparison with LeRobot's loader needs PYRL_LEROBOT_PYTHON, the path of a Python that has lerobot.
"""

import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from pyrl.config.schema import format_bytes
from pyrl.data.batch import SampleSpec
from pyrl.data.buffer_config import BufferConfig
from pyrl.data.data_sets.data_set import Selection
from pyrl.data.formats.scanning import scan
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.export import export_data_set
from pyrl.demos.importing import import_data_set, open_source
from pyrl.spaces import EnvSpec, describe_obs

# What CALVIN's baselines read, and their shortest window.
CALVIN_KEYS, WINDOW = ("rgb_static", "rgb_gripper", "robot_obs"), 16
CALVIN_WINDOWS = SampleSpec(obs_steps=WINDOW, action_steps=WINDOW, past_actions=WINDOW - 1)
# Diffusion Policy's samples.
CHUNKS = SampleSpec(obs_steps=2, action_steps=16)
# Hard links make a set of any length from these steps.
DISTINCT_STEPS, EPISODE_STEPS, EPISODES = 50, 100, 12
VIDEO_SIDE = 256
BUDGET, BATCH = 60 * 10**6, 8
MAX_CONVERSION_ROUNDS = 3


def run(options: Options) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sets = {
            "CALVIN": (_write_calvin(folder / "calvin"), CALVIN_KEYS),
            "video": (_write_video(folder), None),
        }
        for label, (source, keys) in sets.items():
            imported = folder / f"{label}.h5"
            yield from _conversion_rows(
                label, source, keys, imported, min(options.rounds, MAX_CONVERSION_ROUNDS)
            )
            files = _hundred_budgets(imported)
            yield _memory_row(label, files)
            yield _waiting_row(label, files)
            compare = _npz_rows if label == "CALVIN" else _lerobot_rows
            yield from compare(source, files, options.rounds)


def _scene(steps: int, height: int, width: int, seed: int) -> np.ndarray:
    """Flat and shaded patches under a moving camera, which compress about as a rendered scene does."""
    rng = np.random.default_rng(seed)
    size = (width + steps, height)

    def patches(cells: int, resampling: Image.Resampling) -> np.ndarray:
        coarse = Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        return np.asarray(coarse.resize(size, resampling))

    is_shaded = patches(8, Image.Resampling.NEAREST)[..., :1] < 128
    world = np.where(is_shaded, patches(24, Image.Resampling.BICUBIC), patches(12, Image.Resampling.NEAREST))
    return np.stack([world[:, step : step + width] for step in range(steps)])


def _write_calvin(folder: Path) -> Path:
    rng, count = np.random.default_rng(0), DISTINCT_STEPS
    static, gripper, tactile = (_scene(count, *size, 0) for size in ((200, 200), (84, 84), (160, 120)))
    columns = {"rgb_static": static, "rgb_gripper": gripper, "rgb_tactile": np.concatenate([tactile] * 2, -1)}
    depths = {
        "depth_static": static[..., 0],
        "depth_gripper": gripper[..., 0],
        "depth_tactile": tactile[..., :2],
    }
    columns |= {key: values / np.float32(255) for key, values in depths.items()}
    widths = {"actions": 7, "rel_actions": 7, "robot_obs": 15, "scene_obs": 24}
    columns |= {key: rng.normal(size=(count, width)) for key, width in widths.items()}
    folder.mkdir()
    paths = [folder / f"episode_{step:07d}.npz" for step in range(EPISODES * 2 * EPISODE_STEPS)]
    for step, path in enumerate(paths):
        if step < count:
            np.savez_compressed(path, **{key: values[step] for key, values in columns.items()})
        else:
            os.link(paths[step % count], path)
    starts = np.arange(0, len(paths), EPISODE_STEPS)
    np.save(folder / "ep_start_end_ids.npy", np.stack([starts, starts + EPISODE_STEPS - 1], 1))
    return folder


def _write_video(folder: Path) -> Path:
    """H.264, with LeRobot's own key frame interval. Its default, AV1, is slower to decode."""
    rng = np.random.default_rng(0)
    obs = {"top": _scene(EPISODE_STEPS, VIDEO_SIDE, VIDEO_SIDE, 1)}
    obs["state"] = rng.random((EPISODE_STEPS, 14), np.float32)
    spec = EnvSpec(describe_obs({key: values[0] for key, values in obs.items()}), (-1.0,) * 14, (1.0,) * 14)
    episodes = [Episode(obs, rng.random((EPISODE_STEPS, 14), np.float32), None, None)] * EPISODES
    write_demos(folder / "frames.h5", spec, episodes)
    export_data_set(
        open_source(folder / "frames.h5", Selection()), folder / "video", "lerobot", fps=30, num_procs=2
    )
    return folder / "video"


def _conversion_rows(
    label: str, source: Path, keys: tuple[str, ...] | None, output: Path, rounds: int
) -> Iterable[Row]:
    def seconds(num_procs: int, selection: Selection, path: Path) -> float:
        path.unlink(missing_ok=True)
        started = time.perf_counter()
        import_data_set(open_source(source, selection), path, num_procs)
        return time.perf_counter() - started

    def on_one_core(measure: Callable[[], float]) -> float:
        """Or else one process's video decoder would have a core of its own, which two cannot."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        try:
            return measure()
        finally:
            os.sched_setaffinity(0, cores)

    whole, nothing = Selection(obs_keys=keys), Selection(obs_keys=(), num=2)
    taken = interleave(
        {
            "one": partial(on_one_core, partial(seconds, 1, whole, output)),
            "start": partial(seconds, 2, nothing, output.with_name("start.h5")),
            "two": partial(seconds, 2, whole, output),
        },
        rounds,
    )
    steps, one = scan(output).steps, taken["one"]
    two = [total - start for total, start in zip(taken["two"], taken["start"], strict=True)]
    detail = (
        f"{milliseconds(one)} / {milliseconds(two)} for {steps:,} steps, "
        f"a core for each process; starting two takes {statistics.median(taken['start']):.2g} s more"
    )
    yield Row(f"{label}: conversion speed, 2 processes / 1", ratios(one, two), at_least=1.8, detail=detail)


def _hundred_budgets(path: Path) -> list[Path]:
    size = BufferConfig().window_bytes([path], scan(path).spec, SampleSpec())
    links = [path.with_name(f"{path.stem}-{index}.h5") for index in range(-(-100 * BUDGET // size))]
    for link in links:
        os.link(path, link)
    return links


def _memory_row(label: str, files: list[Path]) -> Row:
    # A fresh process, whose heap has no freed room for the window to hide in.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        growth = child.submit(_peak_growth, files).result()
    detail = f"{format_bytes(growth)} / {format_bytes(BUDGET)}: peak resident memory, with index and batch"
    return Row(
        f"{label}: memory / budget, data 100 times the budget", [growth / BUDGET], at_most=1, detail=detail
    )


def _peak_growth(files: list[Path]) -> int:
    def status(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    spec = scan(files[0]).spec
    # A tiny stream first, so that the libraries' code is resident before the count begins.
    with closing(BufferConfig(capacity=4).open_stream(files[:1], spec, CHUNKS)) as stream:
        stream.sample(1)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    with closing(BufferConfig(max_memory=BUDGET).open_stream(files, spec, CHUNKS)) as stream:
        for _ in range(len(stream) // 20 // BATCH):
            stream.sample(BATCH)
    return status("VmHWM") - before


def _waiting_row(label: str, files: list[Path]) -> Row:
    """The learner is ChunkedBC with its default encoders, and looks at each frame once."""
    from pyrl.agents.base import Context
    from pyrl.agents.build import build_algorithm, find_algorithm, parse_agent_cfg

    spec, written = scan(files[0]).spec, dict(type="ChunkedBC", batch_size=BATCH)
    kind = find_algorithm(written)
    cfg = parse_agent_cfg(kind, written, spec)[0]
    algorithm = build_algorithm(kind, cfg, Context(spec))
    with closing(BufferConfig(max_memory=BUDGET).open_stream(files, spec, kind.demo_request(cfg))) as stream:
        algorithm.update(None, stream, 0.0)
        first_fill, started = stream.wait_seconds, time.perf_counter()
        # Far enough to change blocks twice.
        for _ in range(len(stream) // 100 // BATCH):
            algorithm.update(None, stream, 0.0)
        waited, total = stream.wait_seconds - first_fill, time.perf_counter() - started
    detail = f"{waited * 1000:.2g} ms of {total:.3g} s, after a first fill of {first_fill:.2g} s"
    return Row(f"{label}: the learner's wait for data, %", [100 * waited / total], at_most=1, detail=detail)


def _streamed_windows(stack: ExitStack, files: list[Path], wanted: SampleSpec) -> Callable[[], float]:
    """Seconds a window over two refills. Nothing is read ahead, so no read escapes the clock."""
    memory = BufferConfig(max_memory=BUDGET, synchronized=True)
    stream = stack.enter_context(closing(memory.open_stream(files, scan(files[0]).spec, wanted)))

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


def _npz_rows(source: Path, files: list[Path], rounds: int) -> Iterable[Row]:
    rng, paths = np.random.default_rng(0), sorted(source.glob("episode_*.npz"))

    def read(path: Path) -> dict[str, np.ndarray]:
        with np.load(path) as step:
            return {key: step[key] for key in (*CALVIN_KEYS, "actions")}

    def opened_windows() -> float:
        started = time.perf_counter()
        for first in rng.integers(len(paths) - WINDOW, size=BATCH):
            steps = list(map(read, paths[first : first + WINDOW]))
            for key in steps[0]:
                np.stack([step[key] for step in steps])
        return (time.perf_counter() - started) / BATCH

    with ExitStack() as stack:
        taken = interleave(
            {"npz": opened_windows, "ours": _streamed_windows(stack, files, CALVIN_WINDOWS)}, rounds
        )
    detail = (
        f"{milliseconds(taken['npz'])} / {milliseconds(taken['ours'])} for {WINDOW} steps, refills included"
    )
    name = "CALVIN: window sampling speed / opening an .npz for each step"
    yield Row(name, ratios(taken["npz"], taken["ours"]), at_least=10, detail=detail)


def _lerobot_rows(source: Path, files: list[Path], rounds: int) -> Iterable[Row]:
    if not (python := os.environ.get("PYRL_LEROBOT_PYTHON")):
        print("| video: not compared with LeRobot's loader, as PYRL_LEROBOT_PYTHON is not set | | | | | |")
        return
    script = Path(__file__).parents[1] / "tools" / "official_loaders.py"
    command = [python, script, "time", source, str(CHUNKS.obs_steps), str(CHUNKS.action_steps)]
    environment = {**os.environ, "HF_HOME": str(source.with_name("hf")), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        theirs = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))

        def ask(count: int) -> list[str]:
            print(count, file=theirs.stdin, flush=True)
            return theirs.stdout.readline().split()

        # So that it has opened every video.
        decoder = ask(8 * EPISODES)[1]
        measures = {
            "theirs": lambda: float(ask(8 * BATCH)[0]),
            "ours": _streamed_windows(stack, files, CHUNKS),
        }
        taken = interleave(measures, rounds)
    detail = (
        f"{milliseconds(taken['theirs'])} with {decoder} / {milliseconds(taken['ours'])}, refills included"
    )
    name = "video: window sampling speed / LeRobot's own loader"
    yield Row(name, ratios(taken["theirs"], taken["ours"]), at_least=2, detail=detail)
