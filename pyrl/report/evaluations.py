"""The evaluations in a run's folder."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path

from pyrl.config.schema import Count, Fraction, check_value
from pyrl.errors import InputError

_DURING_TRAINING = re.compile(r"eval_[0-9]+")
_Interval = tuple[float, float]


@dataclass(frozen=True)
class Film:
    path: Path
    episode: int
    reward: float
    # None for a task that does not define success.
    succeeded: bool | None


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    step: int
    seed: int
    num: int
    success_rate: float | None
    success_interval: _Interval | None
    success_at_end_rate: float | None
    mean_reward: float
    std_reward: float
    mean_length: float
    changed_since_training: list[str] | None = None

    @property
    def during_training(self) -> bool:
        return _DURING_TRAINING.fullmatch(self.folder.name) is not None

    def films(self) -> list[Film]:
        """None where statistics.csv does not say how the episodes ended."""
        filmed = {path.stem: path for path in self.folder.glob("videos/*.mp4")}
        try:
            with (self.folder / "statistics.csv").open(encoding="utf-8", newline="") as file:
                return [
                    Film(
                        filmed[row["episode"]],
                        int(row["episode"]),
                        float(row["reward"]),
                        None if self.success_rate is None else row["finish"] == "1",
                    )
                    for row in (csv.DictReader(file) if filmed else ())
                    if row["episode"] in filmed
                ]
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            return []


_SUMMARY_KEYS = {
    **dict.fromkeys(("step", "seed", "num"), Count),
    **dict.fromkeys(("success_rate", "success_at_end_rate"), Fraction | None),
    **dict.fromkeys(("mean_reward", "std_reward", "mean_length"), float),
    "success_interval": _Interval | None,
    "changed_since_training": list[str] | None,
}


def read_evaluation(path: Path) -> Evaluation:
    """From its summary.json. Raises ValueError if that is damaged."""
    try:
        summary = check_value(json.loads(path.read_bytes()), dict, "its content")
        values = {key: check_value(summary.get(key), kind, key) for key, kind in _SUMMARY_KEYS.items()}
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return Evaluation(path.parent, **values)
