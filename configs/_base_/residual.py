# The stages before residual RL, under PPO and SAC alike: plan, retrace, and clone action chunks.
scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(
    base_cfg=dict(type="ChunkedBC", action_steps=4, execute_steps=2),
    clone_cfg=dict(lr=2e-3, weight_decay=0.01),
    demo_replay_cfg=dict(
        type="ReplayMemory",
        # Planned on first use. Set buffer_filenames to your own raw file instead.
        record=dict(num=10, expert="planner"),
        # The tries are shared among the demonstrations, and each gets at least one.
        augment=dict(tries=500),
    ),
)

train_cfg = dict(exact_resume=True, n_checkpoint=20_000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=4, reset_each_iteration=False)
