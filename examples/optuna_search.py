"""Optuna chooses each run's settings, and a hook lets it prune a run that lags behind the others.

python examples/optuna_search.py --trials 20
"""

import argparse
from pathlib import Path

import optuna

import pyrl

METRIC = "test/mean_reward"


class Pruning(pyrl.Hook):
    def __init__(self, trial):
        self.trial, self.was_pruned = trial, False

    def after_iteration(self, step, metrics):
        # The metric is there only after an evaluation.
        if METRIC in metrics:
            self.trial.report(metrics[METRIC], step)
            self.was_pruned = self.trial.should_prune()
        # False ends the run as a finished one, so that `pyrl report` shows how far it came.
        return not self.was_pruned


def objective(trial, config, work_dir, changes):
    chosen = {
        "agent_cfg.actor_cfg.optim_cfg.lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        "agent_cfg.gamma": trial.suggest_categorical("gamma", [0.9, 0.99]),
    }
    hook, folder = Pruning(trial), Path(work_dir, f"trial{trial.number}")
    result = pyrl.run(config, cfg_options=changes | chosen, work_dir=folder, seed=trial.number, hooks=[hook])
    if hook.was_pruned:
        raise optuna.TrialPruned
    return result.evaluation["mean_reward"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="gymnasium/ppo_cartpole")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--work-dir", type=Path, default="work_dirs/optuna")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    # With its trials in a file, the search can be continued, or shared among several processes.
    journal = optuna.storages.journal.JournalFileBackend(str(args.work_dir / "optuna.log"))
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(journal),
        study_name="search",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
        load_if_exists=True,
    )
    changes = {
        "train_cfg.total_steps": args.steps,
        "train_cfg.n_eval": args.steps // 5,
        "log_level": "WARNING",
    }
    changes |= {"eval_cfg.num": 20, "eval_cfg.save_video": False}
    study.optimize(lambda trial: objective(trial, args.config, args.work_dir, changes), n_trials=args.trials)
    print(f"The best is trial {study.best_trial.number}, with {study.best_params}: {study.best_value:.1f}")


if __name__ == "__main__":
    main()
