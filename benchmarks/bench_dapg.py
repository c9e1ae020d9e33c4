"""One trained step of the full config, on two cores, in bare steps."""

from collections.abc import Iterable

from benchmarks.bare import bare_step_measure
from benchmarks.harness import Options, Row, interleave, milliseconds, ratios
from benchmarks.paused import paused_run, pyrl_command

CORES = 2
# Four of the config's minibatches. The cost of a step does not fall with n_steps: see the scaling rows.
STEPS = 1024
CHANGES = {
    "train_cfg.n_steps": STEPS,
    # Both of these only shorten the start, which is not timed.
    "agent_cfg.critic_warmup_epoch": 0,
    "agent_cfg.demo_replay_cfg.record.num": 100,
    # No update may be cut short.
    "agent_cfg.max_kl": 1e9,
    "env_cfg.camera_backend": "embree",
}


def run(options: Options) -> Iterable[Row]:
    with paused_run(pyrl_command("ppo_dapg", CHANGES), STEPS, CORES) as ours:
        times = interleave({"ours": ours.seconds_per_step, "bare": bare_step_measure()}, options.rounds)
    yield Row(
        "One trained step of ppo_dapg.py, wall time × 2 cores / one bare step",
        [CORES * ratio for ratio in ratios(times["ours"], times["bare"])],
        at_most=8,
        detail=f"{milliseconds(times['ours'])} of wall time; a bare step is {milliseconds(times['bare'])}",
    )
