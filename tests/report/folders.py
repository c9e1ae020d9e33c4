"""Run folders with chosen numbers, in the formats that the engine writes."""

import json
import shutil
from pathlib import Path

import numpy as np

from pyrl.config.text import config_source
from pyrl.engine.scores import Score, statistics_csv, summarize
from pyrl.utils.video import VideoWriter

RUN_V1 = Path(__file__).resolve().parent.parent / "fixtures" / "run_v1"
MARKUP = "<img src=x onerror=document.title='ran'>\"'&amp; $x^{2$ {{7*7}}"


def write_run(path, successes=(0.0, 0.5, 1.0), *, metric="test/success_rate", ranks=1, **config):
    """A row every 100 steps and 10 seconds: 6 of physics, 3 of update, and 1 that no phase claims."""
    path.mkdir(parents=True)
    shutil.copy(RUN_V1 / "run.json", path)
    plan = json.loads((RUN_V1 / "plan.json").read_text())
    plan["ranks"] *= ranks
    plan["totals"]["total_steps"] = 300
    (path / "plan.json").write_text(json.dumps(plan))
    (path / "config.py").write_text(config_source({"agent_cfg": {"type": "PPO"}, **config}))
    phases = {"time/iteration": 10, "time/physics": 6, "time/update": 3}
    rows = [{"step": 100 * n, "time": 10 * n, **phases, metric: y} for n, y in enumerate(successes, 1)]
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_evaluation(run, name, step, outcomes, video=None, seed=0):
    folder = run / name
    (folder / "videos").mkdir(parents=True)
    scores = [Score(episode, 10, 1.5, outcome, outcome) for episode, outcome in enumerate(outcomes)]
    (folder / "summary.json").write_text(json.dumps({"step": step, "seed": seed, **summarize(scores)}))
    (folder / "statistics.csv").write_text(statistics_csv(scores))
    for episode in range(len(outcomes) if video else 0):
        (folder / "videos" / f"{episode}.mp4").write_bytes(video)
    return folder


def real_video(path):
    with VideoWriter(path, fps=20) as video:
        for shade in range(0, 250, 25):
            video.add(np.full((48, 64, 3), shade, np.uint8))
    return path.read_bytes()
