"""Work that a broken installation may crash or hang, and that therefore runs in a child process."""

import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from pyrl.utils.processes import Child

# Importing torch from a cold network file system can take a minute.
PROBE_SECONDS = 180.0
_MESSAGE_LENGTH = 400

Facts = dict[str, Any]


class ProbeFailure(Exception):
    pass


def run_probe(probe: Callable[[], Facts], gpu: str | None, time_limit: float = PROBE_SECONDS) -> Facts:
    """What `probe` returns in a process that sees only the GPU `gpu`, or no GPU."""
    environment = {"CUDA_VISIBLE_DEVICES": gpu or "", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "DISPLAY": None}
    child = Child(_answer, [probe], environment, quiet=True)
    try:
        if not child.channel.poll(time_limit):
            raise ProbeFailure(f"it did not finish in {time_limit:g} s")
        answer = child.channel.recv()
    except (EOFError, ConnectionError):
        raise ProbeFailure(f"its process {child.cause_of_death()}") from None
    finally:
        child.end()
    if isinstance(answer, str):
        raise ProbeFailure(answer)
    return answer


def _answer(channel: Connection, probe: Callable[[], Facts]) -> None:
    warnings.simplefilter("ignore")
    try:
        channel.send(probe())
    except Exception as error:
        channel.send(" ".join(f"{type(error).__name__}: {error}".split())[:_MESSAGE_LENGTH].rstrip("."))


def torch_build() -> Facts:
    import numpy as np
    import torch

    # This fails where torch was built for another major version of NumPy.
    torch.from_numpy(np.ones(2)).numpy()
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": has_nccl,
        "numpy": np.__version__,
    }


def gpu_computes() -> Facts:
    import torch

    ones = torch.ones(64, 64, device="cuda:0")
    if (total := (ones @ ones).sum().item()) != 64**3:
        raise ArithmeticError(f"a matrix product gave {total} in place of {64**3}")
    free, size = torch.cuda.mem_get_info(0)
    return {"free": free, "total": size}


def simulator_steps() -> Facts:
    import numpy as np

    from pyrl.sim.make import make_env

    env = make_env({"env_name": "PickCube-v0", "obs_mode": "pointcloud", "camera_backend": "embree"})
    env.reset(0)
    return {"points": len(env.step(np.zeros(env.spec.action.shape, np.float32)).obs["xyz"])}


def maniskill3_steps() -> Facts:
    import numpy as np

    from pyrl.sim.make import make_env
    from pyrl.sim.vulkan.choice import fall_back_to_software, visible_gpu

    fall_back_to_software(visible_gpu())
    env = make_env({"env_name": "PickCube-v1"})
    env.reset(0)
    return {"reward": env.step(np.zeros(env.spec.action.shape, np.float32)).reward}
