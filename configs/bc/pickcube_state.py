# Behaviour cloning on PickCube from the simulator's state.
_base_ = ["../_base_/bc.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

agent_cfg = dict(
    batch_size=256,
    actor_cfg=dict(
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape", 256, 256, "action_shape"],
            norm_cfg=None,
            zero_init_output=True,
        ),
    ),
)

train_cfg = dict(total_steps=6000, n_checkpoint=2000)
