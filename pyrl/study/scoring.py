"""`pyrl eval`: scores checkpoints with their runs' own configs, and compares them on the same episodes."""

import csv
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyrl.config.load import load_config
from pyrl.config.overrides import parse_overrides
from pyrl.config.schema import check_value
from pyrl.config.text import differences
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.launch.options import RunOptions
from pyrl.launch.run import run
from pyrl.report.runs import find_runs, run_names
from pyrl.report.statistics import Difference, paired_mean_difference, paired_rate_difference
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import task_arguments
from pyrl.study.grid import name_of
from pyrl.utils.processes import first_imports

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.,=+-]{0,79}")
# For a run that had no eval_cfg.
_PLAIN_EVALUATION = {"num": 100, "save_traj": False}
# Unless its config says otherwise, a test's videos show all that they can.
_FULL_VIDEOS = {"videos_per_outcome": 2, "video_overlay": True, "video_observation": True}
# These choose the episodes and end them. What a policy sees of them, and how it acts, may differ.
_OF_THE_EPISODES = ("env_name", "horizon", "time_horizon_factor", "fix_seed", "vary", "unwrapped")
_OF_THE_REWARD = ("reward_scale", "use_cost", "reward_mode", "ignore_dones")


@dataclass(frozen=True)
class Candidate:
    run: str
    folder: RunDir
    checkpoint: Path
    step: int
    cfg: dict[str, Any]
    test_name: str

    @property
    def label(self) -> str:
        return f"{self.run} at step {self.step:,}"

    @property
    def results(self) -> Path:
        return self.folder.path / self.test_name


def find_candidates(
    paths: Sequence[Path], wanted: Sequence[str], overrides: Sequence[str], num: int | None, name: str
) -> list[Candidate]:
    """Each path is a run, a folder of runs, or one checkpoint of a run."""
    if name and not _NAME.fullmatch(name):
        raise InputError(f"--name {name!r:.100} must be at most 80 letters, digits and the signs _.,=+-.")
    chosen: dict[Path, list[Path]] = {}
    for path in paths:
        if path.is_file():
            if path.suffix != ".ckpt" or not RunDir(folder := path.resolve().parent.parent).config.is_file():
                raise InputError(
                    f"{path} is not a checkpoint in a run's models/ folder. Name a run, or score the file "
                    "with `pyrl run CONFIG --evaluation --resume-from FILE`."
                )
            chosen.setdefault(folder, []).append(path.resolve())
        else:
            for folder in _runs_with_checkpoints(path):
                chosen.setdefault(folder, []).extend(_checkpoints(RunDir(folder), wanted))
    candidates = []
    for run_name, (folder, files) in zip(run_names(list(chosen)), chosen.items(), strict=True):
        cfg = _test_config(RunDir(folder), overrides, num)
        # model_final and model_best usually repeat a numbered checkpoint.
        by_step = {_step_of(path): path for path in reversed(files)}
        for step in sorted(by_step) if "all" in wanted else reversed(by_step):
            test_name = f"test_{step}_{name}" if name else f"test_{step}"
            candidates.append(Candidate(run_name, RunDir(folder), by_step[step], step, cfg, test_name))
    return candidates


def default_name(overrides: Sequence[str], num: int | None, seed: int, is_best: bool = False) -> str:
    """Results of other episodes, or of another env, get folders of their own."""
    changes = {
        key: value if isinstance(value, str) else repr(value) for key, value in parse_overrides(overrides)
    }
    changes |= {
        key: str(value)
        for key, value in (("episodes", num), ("seed", seed), ("checkpoint", "best" * is_best))
        if value
    }
    return name_of(changes)[-80:].lstrip(".,=+-")


def check(candidates: Sequence[Candidate], options: RunOptions) -> None:
    """So that a mistake in the last run shows before the first is scored."""
    seen = [candidates[0].cfg]
    for candidate in candidates:
        if candidate.cfg not in seen:
            seen.append(candidate.cfg)
            score(candidate, replace(options, dry_run=True))


def score(candidate: Candidate, options: RunOptions) -> dict[str, Any]:
    own = {
        "work_dir": candidate.folder.path,
        "resume_from": candidate.checkpoint,
        "test_name": candidate.test_name,
    }
    return run(candidate.cfg, replace(options, evaluation=True, **own)).evaluation or {}  # type: ignore[arg-type]


def why_not_paired(first: Candidate, second: Candidate, by_reward: bool = False) -> str | None:
    both = (_episodes(each.cfg, by_reward) for each in (first, second))
    for key, (one, other) in differences(*both).items():
        remedy = "Add --num." if key == "eval_cfg.num" else "Give both the same with --cfg-options."
        return (
            f"{first.run} and {second.run} cannot be compared on the same episodes, as {key} is {one!r:.100} "
            f"for one and {other!r:.100} for the other. {remedy}"
        )
    return None


def compare(first: Candidate, second: Candidate, has_success: bool) -> dict[str, Any]:
    """The second policy's gain over the first."""
    a, b = (_episode_rows(each.results) for each in (first, second))
    outcomes = [[row["finish"] == "1" for row in rows] for rows in (a, b)]
    result: dict[str, Any] = {"first": str(first.results), "second": str(second.results), "num": len(a)}
    if has_success:
        pairs = list(zip(*outcomes, strict=True))
        result |= {"only_first": pairs.count((True, False)), "only_second": pairs.count((False, True))}
        gain: Difference = paired_rate_difference(*outcomes)
    else:
        if why_not := why_not_paired(first, second, by_reward=True):
            raise InputError(why_not)
        if len(a) < 2:
            raise InputError("One episode's reward gives no interval. Raise --num.")
        gain = paired_mean_difference(*([float(row["reward"]) for row in rows] for rows in (a, b)))
    metric = "success_rate" if has_success else "mean_reward"
    return result | {"metric": metric, "difference": gain.mean, "interval": [gain.low, gain.high]}


def _runs_with_checkpoints(path: Path) -> list[Path]:
    """Among many runs, one that failed before its first checkpoint is passed over."""
    found = find_runs([path])
    trained = [folder for folder in found if any(RunDir(folder).models.glob("model_*.ckpt"))]
    if not trained:
        raise InputError(
            f"{path} holds no checkpoint, as models/model_*.ckpt. Let a run reach its first, which "
            "train_cfg.n_checkpoint sets, or name another folder."
        )
    for folder in (folder for folder in found if folder not in trained):
        logger.warning("%s has no checkpoint, and is left out.", folder)
    return trained


def _checkpoints(folder: RunDir, wanted: Sequence[str]) -> list[Path]:
    present = list(filter(Path.is_file, [*folder.checkpoints_newest_first(), folder.checkpoint("best")]))
    labels = {path.stem.removeprefix("model_"): path for path in present}
    labels |= dict(zip(["last"], present, strict=False))
    if wrong := [label for label in wanted if label not in ("all", *labels)]:
        raise InputError(
            f"{folder.path} has no checkpoint {wrong[0]!r}. Choose from: all, {', '.join(labels)}."
        )
    return present if "all" in wanted else [labels[label] for label in wanted]


def _step_of(path: Path) -> int:
    with first_imports():
        from pyrl.engine.checkpoint import read_checkpoint
        from pyrl.launch.resume import step_of

    return step_of(read_checkpoint(path), path)


def _test_config(folder: RunDir, overrides: Sequence[str], num: int | None) -> dict[str, Any]:
    if not folder.merged_config().is_file():
        raise InputError(f"{folder.path} has no config.py. Score it with `pyrl run CONFIG --evaluation`.")
    stored = load_config(folder.merged_config())
    evaluation: dict[str, Any] = (
        _FULL_VIDEOS | (stored.get("eval_cfg") or _PLAIN_EVALUATION) | {"num_procs": "auto"}
    )
    # The user's change to env_cfg must not be undone by what the run's evaluations laid over it.
    changed = {key.split(".")[1] for key, _ in parse_overrides(overrides) if key.startswith("env_cfg.")}
    if laid_over := evaluation.get("env_cfg"):
        stored["env_cfg"] |= {key: value for key, value in laid_over.items() if key in changed}
        evaluation["env_cfg"] = {key: value for key, value in laid_over.items() if key not in changed}
    # Hooks follow training, and the plan of each checkpoint would bury the scores.
    stored |= {"eval_cfg": evaluation, "log_level": "WARNING", "custom_hooks": None}
    cfg = load_config(stored, [*overrides, *[f"eval_cfg.num={num}"] * (num is not None)])
    if not isinstance(cfg.get("env_cfg"), dict):
        raise InputError(
            f"{folder.path} was trained with no simulator. Name one to score it in, as in "
            "--cfg-options env_cfg.env_name=PickCube-v0."
        )
    eval_cfg = check_value(cfg.get("eval_cfg"), dict, "eval_cfg")
    check_value(eval_cfg.get("env_cfg"), dict | None, "eval_cfg.env_cfg")
    return cfg


def _episodes(cfg: dict[str, Any], with_reward: bool) -> dict[str, Any]:
    eval_cfg = cfg.get("eval_cfg") or {}
    env_cfg = cfg["env_cfg"] | (eval_cfg.get("env_cfg") or {})
    settings = EnvSettings.from_cfg(env_cfg)
    values = vars(settings) | {"reward_mode": env_cfg.get("reward_mode")}
    own = {key: values[key] for key in (*_OF_THE_EPISODES, *_OF_THE_REWARD * with_reward)}
    arguments = task_arguments(settings.simulator_options, with_looks=False)
    return {"env_cfg": own | arguments, "eval_cfg": {"num": eval_cfg.get("num", 1)}}


def _episode_rows(folder: Path) -> list[dict[str, str]]:
    with (folder / "statistics.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
