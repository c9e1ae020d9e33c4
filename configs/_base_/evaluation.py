# Evaluation sizes are totals, whatever the number of GPUs.
eval_cfg = dict(
    type="Evaluation",
    num_procs="auto",
    num=100,
    save_traj=False,
    save_video=True,
    env_cfg=dict(ignore_dones=False),
)
