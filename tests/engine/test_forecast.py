"""The time to finish, against a clock that the test moves."""

from types import SimpleNamespace

import pytest

from pyrl.engine.checkpoint import RunProgress
from pyrl.engine.forecast import Forecast
from pyrl.engine.plan import RankPlan, make_plan
from pyrl.utils import progress
from tests.runs import EVALUATION, parsed, toy_config


def test_the_forecast_covers_training_and_every_evaluation_ahead(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("pyrl.engine.forecast", "pyrl.utils.progress"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    config = parsed(
        toy_config({"train_cfg.total_steps": 200, "train_cfg.n_eval": 80, "eval_cfg": EVALUATION})
    )
    job = SimpleNamespace(
        config=config, plan=make_plan(config, [RankPlan()]), spec=SimpleNamespace(horizon=12)
    )
    forecast, forecasts = Forecast(job, state := RunProgress(0)), []

    def pass_time(seconds):
        clock.now += seconds
        forecasts.append((clock.now, forecast.time_left()))

    def evaluate():
        with forecast.stage("evaluation"), progress.progress_bar("Evaluating", 4, lines=False) as bar:
            for _ in range(4):
                pass_time(5)
                bar.advance()

    with forecast.stage("cloning"), progress.progress_bar("Cloning", 200, lines=False) as bar:
        for _ in range(2):
            pass_time(30)
            bar.advance(100)
            forecast.note_cloning(3000, 30)
    evaluate()
    for step in range(40, 201, 40):
        with forecast.stage("training"):
            pass_time(4)
            pass_time(6)
            state.step = step
        if step in (80, 160, 200):
            evaluate()
        parts = dict(iteration=10, evaluation=0, physics=4, camera=0, acting=0)
        forecast.note_iteration(40, {f"time/{name}": seconds for name, seconds in parts.items()})

    assert forecasts[0][1] is None and all(left.is_rough for _, left in forecasts[1:8])
    # From the second iteration on, each stage has been timed.
    assert [(at + left.seconds, left.is_rough) for at, left in forecasts[8:]] == [
        (pytest.approx(190), False)
    ] * 20
