"""A back end from outside the package trains, resumes, evaluates and loads."""

import h5py
import numpy as np

import pyrl
from tests.runs import REPOSITORY, rows

CONFIG = REPOSITORY / "examples/toy_backend_config.py"
TINY = {
    "train_cfg": dict(total_steps=80, n_steps=80, n_eval=None, n_checkpoint=None),
    "agent_cfg": dict(batch_size=40, num_epoch=1, critic_warmup_epoch=0),
    "rollout_cfg": dict(num_procs=1, envs_per_proc=2),
    "eval_cfg": dict(num=2, num_procs=1, save_traj=True),
    "log_cfg.tensorboard": False,
}


def test_it_trains_resumes_evaluates_and_loads(tmp_path):
    flags = dict(work_dir=tmp_path, seed=0, device="cpu")
    assert pyrl.run(CONFIG, cfg_options=TINY, **flags).step == 80
    longer = {**TINY, "train_cfg.total_steps": 160}
    assert pyrl.run(CONFIG, cfg_options=longer, auto_resume=True, **flags).step == 160
    assert [row["step"] for row in rows(tmp_path) if "env/success_mean" in row] == [80, 160]
    assert pyrl.run(CONFIG, cfg_options=longer, evaluation=True, **flags).evaluation["num"] == 2

    policy, env = pyrl.load_policy(tmp_path / "models/model_final.ckpt"), pyrl.make_env(CONFIG)
    with h5py.File(tmp_path / "test/trajectory.h5") as file:
        evaluated = file["traj_0"]
        obs, _ = env.reset(seed=int(evaluated.attrs["seed"]))
        for expected in evaluated["env_states"][1:]:
            obs, *_ = env.step(policy.act(obs[None])[0])
            np.testing.assert_allclose(obs, expected, atol=1e-6)


def test_it_is_short():
    assert len((REPOSITORY / "examples/toy_backend.py").read_text().splitlines()) <= 60
