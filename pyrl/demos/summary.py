"""What `pyrl demos inspect` says about a file."""

from dataclasses import asdict
from typing import Any

from pyrl.data.formats.contents import DemoFile
from pyrl.spaces import TASK_ARGUMENTS


def summarize(file: DemoFile) -> dict[str, Any]:
    """Plain data for JSON. None stands for what the file does not record."""
    lengths = [episode.length for episode in file.episodes]
    outcomes = [episode.success for episode in file.episodes]
    successes = outcomes.count(True) if any(outcome is not None for outcome in outcomes) else None
    identity = dict(file.identity)
    identity.pop("env_name", None)
    if not identity.get(TASK_ARGUMENTS):
        identity.pop(TASK_ARGUMENTS, None)
    return {
        "path": str(file.path),
        "layout": file.layout.value,
        "origin": file.origin,
        "task": file.task,
        "control_mode": identity.pop("control_mode", None),
        "settings": identity,
        "episodes": len(lengths),
        "steps": sum(lengths),
        "lengths": {"min": min(lengths), "mean": sum(lengths) / len(lengths), "max": max(lengths)},
        "successes": successes,
        "success_rate": None if successes is None else successes / len(lengths),
        "obs": {key: asdict(entry) for key, entry in file.obs.items()},
        "actions": asdict(file.action),
        "fields": sorted(file.fields),
        "has_states": any(name.startswith("env_") for name in file.episodes[0].columns),
        "file_bytes": file.path.stat().st_size,
        "memory_bytes": sum(lengths) * sum(entry.nbytes for entry in (*file.obs.values(), file.action)),
    }
