# A chunked policy from a data set alone, with no simulator. Name the set with
# --cfg-options agent_cfg.demo_replay_cfg.buffer_filenames=PATH. The held-out loss chooses model_best.
scale_cfg = dict(sizes="total", schedule="total")

agent_cfg = dict(
    type="ACT",
    batch_size=32,
    # Many sets record no success, or mark none.
    demo_replay_cfg=dict(type="ReplayMemory", max_memory="4GB", allow_failed=True),
)

train_cfg = dict(total_steps=20_000, n_log=100, n_checkpoint=5000)
