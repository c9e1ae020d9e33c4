"""The tuned PointNet against its bare matrix products, plain PyTorch, and plain PyTorch compiled."""

import copy
import importlib.util
import logging
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Options, Row, interleave, milliseconds, ratios, timed
from pyrl.networks.inputs import point_features
from pyrl.networks.matmul import multiplier
from pyrl.networks.pointnet.model import PointLayers, PointNet
from pyrl.sim.make import make_env

logger = logging.getLogger(__name__)

WIDTHS = (64, 128, 512)
POINTS, GOAL_POINTS = 1200, 50
CPU_CLOUDS, GPU_CLOUDS = 32, 512

Work = Callable[[], object]


def run(options: Options) -> Iterable[Row]:
    device = torch.device(options.device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from _rows(device, options.rounds)
    finally:
        torch.set_num_threads(threads)


def training_rows(options: Options) -> Iterable[Row]:
    """Only the rows on the forward and backward pass."""
    tuned, plain, points, _ = _prepare(torch.device(options.device))
    points = points[:2, :50] if options.dry else points
    return _training_rows(tuned, plain, points, options.rounds, "aot_eager" if options.dry else "inductor")


def _prepare(device: torch.device) -> tuple[PointLayers, PointLayers, Tensor, str]:
    points, source = _clouds()
    if device.type != "cpu":
        points = points.repeat(GPU_CLOUDS // CPU_CLOUDS, 1, 1)
    points = points.to(device)
    setting = f"{len(points)} {source} clouds, " + ("one thread" if points.is_cpu else str(device))
    torch.manual_seed(0)
    tuned = PointNet(points.shape[-1], WIDTHS, feature_transform=[]).layers.to(device)
    plain = copy.deepcopy(tuned)
    plain.tuned = False
    return tuned, plain, points, setting


def _rows(device: torch.device, rounds: int) -> Iterable[Row]:
    tuned, plain, points, setting = _prepare(device)
    yield from _forward_rows(tuned, points, rounds, setting)
    yield from _training_rows(tuned, plain, points, rounds)
    yield _scaling_row(tuned, points, rounds)
    yield _gradient_row(tuned, plain, points[:4])


def _forward_rows(tuned: PointLayers, points: Tensor, rounds: int, setting: str) -> Iterable[Row]:
    works = {
        "tuned": torch.no_grad()(lambda: tuned.pool(points)),
        "torch.mm": _bare_products(tuned, points, lambda weight, rows: lambda values: values @ weight.T),
        "the fastest kernel": _bare_products(
            tuned, points, lambda weight, rows: multiplier(weight, rows, uses=99)
        ),
    }
    times = _per_cloud(works, points, rounds, repeats=4)
    for name in ("torch.mm", "the fastest kernel"):
        yield Row(
            f"PointNet forward / its matrix products by {name}",
            ratios(times["tuned"], times[name]),
            at_most=1.3,
            detail=f"{milliseconds(times['tuned'])} and {milliseconds(times[name])} a cloud; {setting}",
        )


def _training_rows(
    tuned: PointLayers, plain: PointLayers, points: Tensor, rounds: int, backend: str = "inductor"
) -> Iterable[Row]:
    works = {"tuned": _training_step(tuned.pool, points), "plain": _training_step(plain.pool, points)}
    compiled = _training_step(
        torch.compile(lambda clouds: plain(clouds).max(dim=1).values, fullgraph=True, backend=backend), points
    )
    try:
        compiled()
        works["compiled"] = compiled
    except RuntimeError as error:
        logger.warning("torch.compile does not work here, so its row is left out: %.300s", error)
    times = _per_cloud(works, points, rounds, repeats=1 if points.is_cpu else 20)
    for name, target in zip(("plain", "compiled"), (6, 1) if points.is_cpu else (10, 4), strict=True):
        if name in times:
            yield Row(
                f"PointNet forward and backward: {name} PyTorch / ours",
                ratios(times[name], times["tuned"]),
                at_least=target,
                detail=" and ".join(
                    milliseconds([seconds * len(points) for seconds in times[side]])
                    for side in (name, "tuned")
                )
                + f" for {len(points)} clouds of {points.shape[1]:,} points",
            )
    ours, theirs = (_peak_bytes(works[name], points.device) for name in ("tuned", "plain"))
    yield Row(
        "PointNet peak memory: ours / plain PyTorch",
        [ours / theirs],
        at_most=0.1,
        detail=f"{ours / 1e6:.3g} MB and {theirs / 1e6:.3g} MB of tensors",
    )


def _scaling_row(tuned: PointLayers, points: Tensor, rounds: int) -> Row:
    usual = points[: len(points) // 10 * 10]
    large = usual.reshape(len(usual) // 10, -1, usual.shape[-1])
    works = {"usual": _training_step(tuned.pool, usual), "large": _training_step(tuned.pool, large)}
    times = _per_cloud(works, usual, rounds, repeats=2)
    return Row(
        "PointNet forward and backward, time per point: ten times the points / usual",
        ratios(times["large"], times["usual"]),
        at_most=1,
        detail=f"{large.shape[1]:,} and {usual.shape[1]:,} points a cloud",
    )


def _gradient_row(tuned: PointLayers, plain: PointLayers, points: Tensor) -> Row:
    gradients = []
    for layers in (copy.deepcopy(tuned).double(), copy.deepcopy(plain).double()):
        loss = layers.pool(points.double()).square().sum()
        gradients.append(torch.autograd.grad(loss, list(layers.parameters())))
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(*gradients, strict=True)]
    return Row(
        "PointNet gradients in float64: error / size",
        [max(errors).item()],
        at_most=1e-12,
        detail="the worst tensor, against plain PyTorch",
    )


def _bare_products(layers: PointLayers, points: Tensor, prepare: Callable[[Tensor, int], Callable]) -> Work:
    """The products alone, in chunks that suit the device, with their weights made ready beforehand."""
    chunks = [chunk.flatten(0, 1) for chunk in points.split(1 if points.is_cpu else 128)]
    steps = [prepare(layer.linear.weight.detach(), len(chunks[0])) for layer in layers]

    def work() -> None:
        for values in chunks:
            for step in steps:
                values = step(values)

    return work


def _training_step(pool: Callable[[Tensor], Tensor], points: Tensor) -> Work:
    return lambda: pool(points).square().sum().backward()


def _per_cloud(
    works: dict[str, Work], points: Tensor, rounds: int, repeats: int = 1
) -> dict[str, list[float]]:
    def to_completion(work: Work) -> Work:
        return (lambda: (work(), torch.cuda.synchronize(points.device))) if points.is_cuda else work

    times = interleave({name: timed(to_completion(work), repeats) for name, work in works.items()}, rounds)
    return {name: [seconds / len(points) for seconds in each] for name, each in times.items()}


def _peak_bytes(work: Work, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in changes]).max())


def _clouds() -> tuple[Tensor, str]:
    if importlib.util.find_spec("mani_skill2") is None:
        # Scattered points have more distinct winners than surfaces do, so this is the harder case.
        generator = torch.Generator().manual_seed(0)
        return torch.rand(CPU_CLOUDS, POINTS + GOAL_POINTS, 6, generator=generator), "synthetic"
    env = make_env(
        dict(
            type="gym",
            env_name="PickCube-v0",
            obs_mode="pointcloud",
            control_mode="pd_ee_delta_pose",
            obs_frame="ee",
            n_points=POINTS,
            n_goal_points=GOAL_POINTS,
            camera_backend="embree",
        )
    )
    try:
        actions = (
            np.random.default_rng(0).uniform(-1, 1, (CPU_CLOUDS, *env.spec.action.shape)).astype("float32")
        )
        clouds = []
        for index, action in enumerate(actions):
            if index % 8 == 0:
                env.reset(seed=index)
            obs = env.step(action).obs
            clouds.append(point_features({key: torch.tensor(obs[key]) for key in ("xyz", "rgb")}))
    finally:
        env.close()
    return torch.stack(clouds), "PickCube"
