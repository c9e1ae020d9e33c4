"""The checkpoint file: plain data that describes itself, and is read without running any of it."""

import copy
import io
import logging
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from pyrl.compat.checkpoint import ReferenceCheckpoint
from pyrl.config.schema import Cfg
from pyrl.errors import InputError
from pyrl.spaces import EnvSpec
from pyrl.version import __version__

logger = logging.getLogger(__name__)

FORMAT = "pyrl-checkpoint"
VERSION = 1
# Files that are taken for checkpoints, by how they begin. They are not damaged, so must not be called so.
_OTHER_KINDS = {
    rb'.{5}\0{3}\{\s*"': "a safetensors file. Convert it: torch.save(safetensors.torch.load_file(IN), OUT)",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page, as a failed download leaves. Download it again",
    rb"\x89HDF": "an HDF5 file. Demonstrations go in buffer_filenames",
    rb"\x08.\x12\x07pytorch": "an exported ONNX policy. Name the checkpoint that it came from",
    rb"PK.{28}[^/]*\.npy": "a NumPy archive. Save the weights with torch.save",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
}


class DamagedCheckpointError(InputError):
    pass


@dataclass
class RunProgress:
    """Where a run stands. Every random stream is derived from `seed` and `step`, so none is stored."""

    seed: int
    # None until a plan is made.
    schedule_factor: int | None = None
    step: int = 0
    seconds: float = 0.0
    episodes: int = 0
    updates: int = 0
    # Iterations that have been reported, each as a line of metrics.jsonl.
    rows: int = 0
    # The metrics of an iteration that was trained, but not yet evaluated and logged.
    unreported: dict[str, float] | None = None
    reported_step: int = 0
    best_score: list[float] | None = None
    # The total of steps at the time that a hook ended the run.
    stopped_short_of: int | None = None

    def has_ended(self, total_steps: int) -> bool:
        return self.step >= total_steps or self.stopped_short_of == total_steps


@dataclass(frozen=True)
class Checkpoint:
    config: Cfg
    spec: EnvSpec
    agent: Mapping[str, Any]
    progress: RunProgress
    # Each rank's position in the demonstrations.
    ranks: list[dict[str, Any]]
    # The state of each hook that has one, by name.
    hooks: dict[str, Any] = field(default_factory=dict)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "pyrl_version": __version__,
        "config": checkpoint.config,
        "spec": checkpoint.spec.to_dict(),
        "agent": _on_cpu(checkpoint.agent),
        "progress": asdict(checkpoint.progress),
        "ranks": checkpoint.ranks,
        "hooks": checkpoint.hooks,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def read_checkpoint(path: Path) -> Checkpoint | ReferenceCheckpoint:
    content = read_tensors(path)
    return decode_checkpoint(content, path) or ReferenceCheckpoint.from_file(content, path)


def decode_checkpoint(content: Any, path: Path) -> Checkpoint | None:
    """None for a torch file that pyrl did not write."""
    if not (isinstance(content, Mapping) and content.get("format") == FORMAT):
        return None
    if content.get("version") != VERSION:
        raise InputError(
            f"{path} has checkpoint format {content.get('version')!r}, but this pyrl reads format "
            f"{VERSION}. Upgrade pyrl."
        )
    try:
        spec, progress = EnvSpec.from_dict(content["spec"]), dict(content["progress"])
        # A file without "hooks" has the state of these two in its progress.
        curriculum, seconds = progress.pop("curriculum", None), progress.pop("phase_seconds", {})
        hooks = content.get("hooks", {"ReverseCurriculum": curriculum, "Diagnosis": {"seconds": seconds}})
        return Checkpoint(
            content["config"], spec, content["agent"], RunProgress(**progress), content["ranks"], hooks
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{path} is incomplete ({error}). Use another checkpoint.") from error


def read_tensors(path: Path) -> Any:
    """Load tensors and plain data. Nothing in the file is run."""
    # Unlike Path's, these do not raise for a name that is too long or a folder that is closed.
    if not os.path.isfile(path):  # noqa: PTH113
        what = "is a folder" if os.path.isdir(path) else "does not exist, or is out of reach"  # noqa: PTH112
        raise InputError(f"The checkpoint {path} {what}. Give a file such as RUN/models/model_final.ckpt.")
    _warn_of_old_torch()
    try:
        with path.open("rb") as file:
            head = file.read(256)
        for pattern, kind in _OTHER_KINDS.items():
            if re.match(pattern, head, re.DOTALL):
                raise InputError(f"{path} is no torch checkpoint, but {kind}.")
        # torch.load does not check the sums that torch.save writes, and would accept flipped bits.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                    raise zipfile.BadZipFile("it is a compressed archive")
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"The checkpoint {path} cannot be read. Check its permissions.") from error
    except pickle.UnpicklingError as error:
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds objects other than tensors and plain data, which pyrl does not "
            "load. Use another checkpoint."
        ) from error
    except Exception as error:
        # torch reports a broken file with nearly any kind of exception.
        cause = str(error).partition(". ")[0] or type(error).__name__
        raise DamagedCheckpointError(f"{path} is damaged or no checkpoint ({cause}). Use another.") from error


@cache
def _warn_of_old_torch() -> None:
    if torch.__version__ < "2.10":
        logger.warning(
            "With torch %s, a crafted checkpoint can run code (CVE-2026-24747). Load only files that you "
            "trust, or upgrade to torch 2.10.",
            torch.__version__,
        )


def require_plain(state: Any, source: str) -> None:
    """Any other object would be written, and then make the whole checkpoint unreadable."""
    if type(state) in (dict, OrderedDict, list, tuple):
        for entry in [*state, *state.values()] if isinstance(state, dict) else state:
            require_plain(entry, source)
    elif type(state) not in (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter):
        raise InputError(
            f"{source} holds a {type(state).__module__}.{type(state).__name__}, but a checkpoint takes only "
            "tensors, Python's numbers and strings, and lists and dicts of those. Convert it."
        )


def frozen_copy(state: Any) -> Any:
    """A copy on the CPU that no later training step can change. Tensors that share memory there still do."""
    return copy.deepcopy(_on_cpu(state))


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, Mapping):
        return {key: _on_cpu(entry) for key, entry in value.items()}
    return type(value)(map(_on_cpu, value)) if isinstance(value, (list, tuple)) else value
