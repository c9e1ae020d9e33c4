import runpy

import pytest

from tests.runs import EVALUATION, REPOSITORY, rows, toy_config


@pytest.mark.optuna
def test_a_trial_that_lags_is_pruned_at_its_first_evaluation(tmp_path):
    import optuna

    objective = runpy.run_path(str(REPOSITORY / "examples/optuna_search.py"))["objective"]
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    # The toy's rewards are negative, so the larger scale makes the second trial the worse.
    for scale in (1, 100):
        changes = {"train_cfg.total_steps": 80, "train_cfg.n_eval": 40, "env_cfg.reward_scale": scale}
        config = toy_config({"eval_cfg": EVALUATION, **changes})
        study.optimize(lambda trial, config=config: objective(trial, config, tmp_path, {}), n_trials=1)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert [len(rows(tmp_path / f"trial{number}")) for number in (0, 1)] == [2, 1]
    assert study.best_value == rows(tmp_path / "trial0")[-1]["test/mean_reward"]
    assert f"lr={study.best_params['lr']}" in (tmp_path / "trial0/config.py").read_text()
