"""How the time and memory of the whole loop grow with each size. An instant env leaves pyrl's own share."""

from collections.abc import Iterable

from benchmarks import instant_env
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from benchmarks.paused import REPOSITORY, paused_run, pyrl_command

BASE = {
    "custom_imports": {"imports": [instant_env.__name__], "paths": [str(REPOSITORY)]},
    "env_cfg": {"_delete_": True, "env_name": instant_env.NAME, "points": 64},
    "eval_cfg": None,
    "agent_cfg.demo_replay_cfg": None,
    "agent_cfg.clone_cfg": None,
    "agent_cfg.critic_warmup_epoch": 0,
    "agent_cfg.max_kl": 1e9,
    "rollout_cfg.num_procs": 2,
    "train_cfg.n_steps": 1000,
}
# The most that the time of a step may grow by. Flat leaves a tenth for noise.
TENFOLD = {
    "n_steps": ({"train_cfg.n_steps": 10_000}, 1.1),
    "simulators": ({"rollout_cfg.num_procs": 20}, 10),
    "points": ({"env_cfg.points": 640}, 10),
}


def run(options: Options) -> Iterable[Row]:
    with paused_run(pyrl_command("quickstart", BASE), BASE["train_cfg.n_steps"]) as base:
        for name, (changes, limit) in TENFOLD.items():
            grown = {**BASE, **changes}
            with paused_run(pyrl_command("quickstart", grown), grown["train_cfg.n_steps"]) as large:
                times = interleave(
                    {"base": base.seconds_per_step, "large": large.seconds_per_step}, options.rounds
                )
                memory = large.memory(), base.memory()
            yield Row(
                f"Ten times the {name}: time a step / before",
                ratios(times["large"], times["base"]),
                at_most=limit,
                detail=f"{milliseconds(times['large'])} and {milliseconds(times['base'])}",
            )
            yield Row(
                f"Ten times the {name}: memory of the run / before",
                [memory[0] / memory[1]],
                at_most=10,
                detail=f"{memory[0] / 1e6:.0f} and {memory[1] / 1e6:.0f} MB",
            )
