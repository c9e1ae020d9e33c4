"""The flags of ManiSkill2-Learn's run_rl.py."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pyrl.cli import run
from pyrl.cli.main import build_parser
from pyrl.engine.checkpoint import Checkpoint, RunProgress, encode_checkpoint
from pyrl.engine.restore import restore_algorithm, restore_policy
from pyrl.engine.run_dir import RunDir
from pyrl.errors import InputError
from pyrl.launch.resume import find_start
from pyrl.launch.work_dir import choose_folder
from tests.agents.helpers import CLOUD_SPEC, assert_same, iterate, make_agent, weights

FLAGS = {
    "--cfg-options a=1 b=2": dict(cfg_options=["a=1", "b=2"]),
    "--opt a=1 --opt b=2": dict(cfg_options=["a=1", "b=2"]),
    "--work-dir D": dict(work_dir="D"),
    "--with-agent-type": dict(with_agent_type=True),
    "--agent-type-first": dict(agent_type_first=True),
    "--dev": dict(dev=True),
    "--clean-up": dict(clean_up=True),
    "--evaluation": dict(evaluation=True),
    "--eval": dict(evaluation=True),
    "--test-name N": dict(test_name="N"),
    "--reg-loss": dict(reg_loss=True),
    "--resume-from F G": dict(resume_from=["F", "G"]),
    "--auto-resume": dict(auto_resume=True),
    "--resume-keys-map a=b c=None": dict(resume_keys_map=["a=b", "c=None"]),
    "--gpu-ids 0 2": dict(gpu_ids=[0, 2]),
    "--num-gpus 2": dict(num_gpus=2),
    "--sim-gpu-ids 1 3": dict(sim_gpu_ids=[1, 3]),
    "--seed 4": dict(seed=4),
    "--debug": dict(debug=True),
    "--cudnn_benchmark": dict(cudnn_benchmark=True),
}


def options_of(flags):
    args = build_parser().parse_args(["run", "config.py", *flags.split()])
    return run.options_of(args)


@pytest.mark.parametrize("flags", FLAGS)
def test_each_flag_reaches_the_run(flags):
    assert options_of(flags) == replace(options_of(""), **FLAGS[flags])


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        ("", "work_dirs/config/DATE"),
        ("--work-dir D", "D"),
        ("--work-dir D --with-agent-type", "D/PPO"),
        ("--work-dir D --agent-type-first", "D/PPO"),
        ("--work-dir D --with-agent-type --dev", "D/PPO/DATE"),
        ("--agent-type-first", "work_dirs/PPO/config/DATE"),
    ],
)
def test_folder_flags(flags, folder):
    chosen = choose_folder(options_of(flags), "config", "PPO")[0].path.relative_to(Path.cwd())
    assert re.sub(r"[0-9]{8}_[0-9]{6}", "DATE", str(chosen)) == folder


def reference_state(agent):
    networks = {"actor": agent.policy.actor, **agent.networks}
    return {f"{name}.{k}": v.clone() for name, part in networks.items() for k, v in part.state_dict().items()}


def saved(path, state):
    path.parent.mkdir(exist_ok=True)
    torch.save({"meta": {}, "state_dict": state}, path)
    return path


def start_of(folder, flags, **cfg):
    return find_start(options_of(flags), cfg, RunDir(folder), 0)


@pytest.fixture(scope="module")
def trained():
    agent = make_agent("PPO", CLOUD_SPEC, seed=1)
    iterate(agent, 0)
    return agent


def changed_by(start):
    """The tensors of a fresh agent that this start replaces, and the agent."""
    agent = make_agent("PPO", CLOUD_SPEC)
    before = weights(agent)
    restore_algorithm(agent, start)
    return {name for name, value in weights(agent).items() if not torch.equal(value, before[name])}, agent


def test_several_files_load_in_order_and_the_flag_beats_the_config(tmp_path, trained):
    whole = saved(tmp_path / "whole.ckpt", reference_state(make_agent("PPO", CLOUD_SPEC, seed=2)))
    critic = {k: v for k, v in reference_state(trained).items() if k.startswith("critic.")}
    start = start_of(
        tmp_path, f"--resume-from {whole} {saved(tmp_path / 'c.ckpt', critic)}", resume_from="no"
    )
    _, agent = changed_by(start)
    assert_same(*(each.critic.values[0].backbone.final_mlp.state_dict() for each in (agent, trained)))
    assert_same(agent.policy.state_dict(), make_agent("PPO", CLOUD_SPEC, seed=2).policy.state_dict())
    assert start.progress.step == 0 and start_of(tmp_path, "", resume_from=str(whole)).source == whole


def test_an_encoder_alone_starts_an_agent(tmp_path, trained, caplog):
    path = tmp_path / "encoder.pth"
    torch.save(trained.policy.actor.encoder.state_dict(prefix="module.encoder."), path)
    flags = f"--resume-from {path} --resume-keys-map encoder=actor.backbone.visual_nn"
    with pytest.raises(InputError, match="it lacks"):
        changed_by(start_of(tmp_path, flags))
    changed, agent = changed_by(start_of(tmp_path, f"{flags} .*=None"))
    assert changed == {name for name in weights(agent) if "visual_nn" in name}
    assert_same(agent.policy.actor.encoder.state_dict(), trained.policy.actor.encoder.state_dict())
    assert "of the actor start afresh: backbone.final_mlp" in caplog.text and agent.updates == 0


@pytest.mark.parametrize("ours", [False, True])
def test_dropped_keys_start_afresh_in_training_and_are_never_scored(tmp_path, trained, ours):
    path = saved(tmp_path / "a.ckpt", reference_state(trained))
    if ours:
        path.write_bytes(
            encode_checkpoint(Checkpoint({}, CLOUD_SPEC, trained.state_dict(), RunProgress(0), []))
        )
    everything, _ = changed_by(start_of(tmp_path, f"--resume-from {path}"))
    start = start_of(tmp_path, f"--resume-from {path} --resume-keys-map actor.backbone.visual_nn=None")
    changed, agent = changed_by(start)
    assert changed and everything - changed == {name for name in everything if "visual_nn" in name} != set()
    with pytest.raises(InputError, match="it lacks"):
        restore_policy(agent.policy, start.checkpoint, path)


def test_a_target_critic_that_is_dropped_follows_the_loaded_critic(tmp_path):
    state = reference_state(make_agent("SAC", seed=1))
    path, agent = saved(tmp_path / "sac.ckpt", state), make_agent("SAC")
    restore_algorithm(agent, start_of(tmp_path, f"--resume-from {path} --resume-keys-map target_critic=None"))
    assert_same(agent.target_critic.state_dict(), make_agent("SAC", seed=1).critic.state_dict())


@pytest.mark.parametrize(
    ("rule", "message"),
    [("actor", "not PATTERN=NEW"), ("(=a", "not PATTERN=NEW"), (r"actor=\1", "not PATTERN=NEW")]
    + [("visual_nn=a", "matches the start of no key"), (".*=None", "drops every weight")],
)
def test_a_bad_map_is_refused(tmp_path, trained, rule, message):
    path = saved(tmp_path / "a.ckpt", reference_state(trained))
    with pytest.raises(InputError, match=message):
        start_of(tmp_path, f"--resume-from {path} --resume-keys-map {rule}")


def test_the_search_takes_the_final_or_highest_checkpoint_and_runs_no_file_name(tmp_path, trained):
    for label in ("900", "1000", "9*999"):
        saved(tmp_path / f"models/model_{label}.ckpt", reference_state(trained))
    start = start_of(tmp_path, "--auto-resume")
    assert (start.source.name, start.progress.step, start.continues) == ("model_1000.ckpt", 1000, True)
    final = saved(tmp_path / "models/model_final.ckpt", reference_state(trained))
    assert start_of(tmp_path, "--auto-resume").source == start_of(tmp_path, "--evaluation").source == final


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--auto-resume --clean-up", "--clean-up"),
        ("--evaluation --clean-up", "--clean-up"),
        ("--auto-resume --resume-from other.ckpt", "--resume-from"),
        ("--test-name mine", "--test-name"),
    ],
)
def test_the_log_names_a_flag_without_effect(tmp_path, trained, caplog, flags, idle):
    saved(tmp_path / "models/model_5.ckpt", reference_state(trained))
    with caplog.at_level(logging.INFO, "pyrl"):
        options_of(flags).report_idle_flags({})
        start_of(tmp_path, flags)
    assert re.search(f"{idle} .*has no effect", caplog.text)
