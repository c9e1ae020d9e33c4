import contextlib
import json
import logging
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.config.load import load_config
from pyrl.config.text import config_source, differences
from pyrl.errors import InputError


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_bases_merge_and_delete(tmp_path):
    write(tmp_path, "sub dir/base.py", "env_cfg = dict(a=1, b=dict(c=2, d=3), e=dict(f=4))")
    child = "_base_ = [\n'sub dir/base.py',\n]\n"
    child += "env_cfg = dict(b=dict(c=5), e=dict(_delete_=True, g=6), h=dict(_delete_=True))"
    assert load_config(write(tmp_path, "child.py", child)) == {
        "env_cfg": {"a": 1, "b": {"c": 5, "d": 3}, "e": {"g": 6}, "h": {}}
    }


def test_a_base_may_be_a_shipped_config(tmp_path):
    cfg = load_config(
        write(tmp_path, "mine.py", "_base_ = 'ppo_dapg'\nenv_cfg = dict(env_name='LiftCube-v0')")
    )
    assert (cfg["env_cfg"]["env_name"], cfg["env_cfg"]["n_points"]) == ("LiftCube-v0", 1200)


def test_file_variables_and_base_values_refer_to_the_real_files(tmp_path):
    write(tmp_path, "base.py", "env_cfg = dict(a=7)")
    text = "_base_ = 'base.py'\nagent_cfg = dict(path='{{ fileDirname }}/x.h5', a={{_base_.env_cfg.a}})"
    assert load_config(write(tmp_path, "c.py", text))["agent_cfg"] == {"path": f"{tmp_path}/x.h5", "a": 7}


def test_a_python_file_reads_and_changes_what_it_inherits(tmp_path):
    write(tmp_path, "base.yaml", "_width: 4\nenv_cfg: {keys: [a], b: {c: 1}, gone: 0}")
    text = "_base_ = 'base.yaml'\n_base_.env_cfg.b.c = 2\n_base_.env_cfg.pop('gone')\n"
    text += "agent_cfg = dict(keys={{_base_.env_cfg.keys}}, width=2 * _base_._width)"
    assert load_config(write(tmp_path, "c.py", text)) == {
        "env_cfg": {"keys": ["a"], "b": {"c": 2}},
        "agent_cfg": {"keys": ["a"], "width": 8},
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.py", "env_cfg = dict(path='{{$PYRL_ROOT:/a}}/x', n={{'$PYRL_UNSET:3'}})"),
        ("c.yaml", "env_cfg: {path: '{{$PYRL_ROOT:/a}}/x', n: 3}"),
    ],
)
def test_environment_variables(tmp_path, monkeypatch, name, text):
    monkeypatch.setenv("PYRL_ROOT", "/b")
    assert load_config(write(tmp_path, name, text)) == {"env_cfg": {"path": "/b/x", "n": 3}}


def test_a_long_chain_of_bases_is_refused(tmp_path):
    for index in range(65):
        write(tmp_path, f"{index}.py", f"_base_ = '{index + 1}.py'")
    with pytest.raises(InputError, match=r"0\.py inherits from more than 64 files"):
        load_config(tmp_path / "0.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.py", "# café\r\nimport os\r\nenv_cfg = dict(name=os.path.join('é', '机器'), n=3)\r\n"),
        ("c.yaml", "env_cfg:\r\n  name: é/机器\r\n  n: 3\r\n"),
        ("c.JSON", '{"env_cfg":\r\n {"name": "é/机器", "n": 3}}'),
    ],
)
def test_files_as_editors_save_them(tmp_path, name, text, encoding):
    write(tmp_path, name, text.encode(encoding))
    child = write(tmp_path, "child.yml", f"_base_: {name}\nseed: 1\n")
    assert load_config(child) == {"env_cfg": {"name": "é/机器", "n": 3}, "seed": 1}


YAML_BOMB = "_a0: &a0 [x, x, x]\n" + "".join(
    f"_a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.py", "_base_ = 'c.py'", "cycle"),
        ("c.py", "_base_ = 'absent.py'", r"'absent.py', the _base_ of .*c\.py"),
        ("c.py", "_base_ = 3", "must be a path"),
        ("c.py", "\n\nenv_cfg = dict(", r"c\.py, line 3"),
        ("c.py", "_base_ = [\n'quickstart']\n\nseed = 1 / 0", r"c\.py, line 4: ZeroDivisionError"),
        ("c.py", "seed = 'é'".encode("latin-1"), "Save it as UTF-8"),
        ("c.py", "trian_cfg = dict(a=1)", "Did you mean 'train_cfg'"),
        ("c.py", "env_cfg = dict(type=dict)", "env_cfg.type is a type"),
        ("c.py", "#" * 1_000_001, "larger than"),
        ("c.py", "_base_ = ['quickstart', 'ppo_state']", "two of its bases set agent_cfg, env_cfg"),
        ("c.py", "_base_ = 'quickstart'\nseed = {{_base_.absent}}", r"c\.py, line 2: KeyError: 'absent'"),
        ("c.py", "seed = {{'$PYRL_UNSET:'}}", "needs the environment variable PYRL_UNSET"),
        ("c.py", "env_cfg = dict()\nenv_cfg['a'] = env_cfg", "nested"),
        ("c.py", "raise SystemExit(3)", r"c\.py, line 1: SystemExit"),
        ("c.json", '{"seed": 1,\n}', r"c\.json, line [12]"),
        ("c.txt", "", "must end in"),
        ("c.json", '{"seed": 1, "seed": 2}', "given twice"),
        ("c.json", "[" * 100_000, "nested"),
        ("c.json", '{"env_cfg": ' + "[" * 40 + "]" * 40 + "}", "nested"),
        ("c.yaml", "seed: 1\nseed: 2", "given twice"),
        ("c.yaml", "\nseed: 010", "line 2: .* base 8"),
        ("c.yaml", "seed: 1:30.5", "base 60"),
        ("c.yaml", "env_cfg:\n  on: 1", "key env_cfg.True is not text"),
        ("c.yaml", "env_cfg:\n  2020-01-01: 1", "is not text"),
        ("c.yaml", "env_cfg:\n  a: 1\n\tb: 2", r"c\.yaml, line 3"),
        ("c.yaml", "seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("c.yaml", "- 1", "mapping of sections"),
        ("c.yaml", YAML_BOMB, "more than 100,000 values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_get_one_clear_error(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, name, content))


def test_helper_variables_are_dropped_and_unused_ones_reported(tmp_path, caplog):
    text = "width = 3\nshared = dict(w=width)\nenv_cfg = dict(a=shared)\ntotal_steps = 5"
    with caplog.at_level(logging.WARNING):
        assert load_config(write(tmp_path, "c.py", text)) == {"env_cfg": {"a": {"w": 3}}}
    assert "total_steps" in caplog.text and "width" not in caplog.text


def test_a_misspelt_shipped_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_config("quikstart")


def test_custom_imports_remember_the_folder_that_holds_them(tmp_path):
    write(tmp_path, "my_module.py", "")
    cfg = load_config(write(tmp_path, "c.py", "custom_imports = dict(imports=['my_module'])"))
    assert cfg["custom_imports"]["paths"] == [str(tmp_path)]


def test_a_saved_config_loads_as_the_same(tmp_path):
    awkward = {"a\\b(.*?)": None, "class": (1,), "inf": math.inf, "text": "{{ fileDirname }}'\"\né", "e": {}}
    for cfg in ({"env_cfg": awkward}, load_config("ppo_dapg")):
        assert load_config(write(tmp_path, "saved.py", config_source(cfg))) == cfg
    assert json.dumps(cfg)


def test_a_section_that_another_config_turns_off_is_not_called_unset():
    assert differences({"a": {"b": 1}}, {"a": None}) == {"a": ["(a section)", None], "a.b": [1, "(not set)"]}


def test_the_full_config_has_the_values_of_the_five_gpu_config(golden):
    changed = differences(load_config(golden / "five_gpu_config.py"), load_config("ppo_dapg"))
    demos = "agent_cfg.demo_replay_cfg"
    assert set(changed) == {
        *(f"{demos}.{key}" for key in ("buffer_filenames", "record.num", "dynamic_loading")),
        *(
            f"env_cfg.{key}"
            for key in ("control_mode", "reward_mode", "obs_frame", "n_points", "n_goal_points")
        ),
        *("rollout_cfg.multi_thread", "eval_cfg.use_hidden_state", "eval_cfg.log_every_step"),
    }


def test_yaml_scalars_mean_what_they_do_in_python(tmp_path):
    text = "env_cfg: {a: 3e-4, b: -.5, c: 2.0E4, d: None, e: ~, f: '1e3', g: 1_000, h: 1e3x}"
    text += "\nseed: !!python/tuple [1, 2]"
    cfg = load_config(write(tmp_path, "c.yaml", text))
    assert cfg["seed"] == [1, 2]
    assert cfg["env_cfg"] == dict(a=0.0003, b=-0.5, c=20000, d=None, e=None, f="1e3", g=1000, h="1e3x")


def test_a_stray_key_is_noticed_though_a_section_has_one_of_its_name(tmp_path, caplog):
    with pytest.raises(InputError, match="'n_steps' is not a section"):
        load_config(write(tmp_path, "c.yaml", "_base_: ppo_dapg\ntrain_cfg:\n  n_updates: 1\nn_steps: 5"))
    load_config(write(tmp_path, "c.py", "_base_ = 'ppo_dapg'\nn_steps = 5"))
    assert "sets n_steps, which has no effect" in caplog.text


def test_yaml_anchors_are_helpers(tmp_path):
    text = "sizes: &sizes {a: 1, b: 2}\nenv_cfg:\n  <<: *sizes\n  b: 3"
    assert load_config(write(tmp_path, "c.yaml", text)) == {"env_cfg": {"a": 1, "b": 3}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.py", "env_cfg = dict(path='{{ fileDirname }}/x.h5')"),
        ("c.py", "env_cfg = dict(path=f\"{{fileDirname}}/{'x'}.h5\")"),
        ("c.yaml", "env_cfg:\n  path: {{ fileDirname }}/x.h5"),
        ("c.json", '{"env_cfg": {"path": "{{ fileDirname }}/x.h5"}}'),
    ],
)
def test_a_folders_name_stays_text(tmp_path, name, text):
    folder = tmp_path / """it's "é" + str(1) + '\\n' {2} #: 3"""
    assert load_config(write(folder, name, text))["env_cfg"]["path"] == f"{folder}/x.h5"


_YAML_PIECES = [*"[]{},:-?'\"#|>\n\t 10.e", "\n  ", "a: ", "&a ", "*a", "<<: ", "2001-13-01", "None"]
_YAML_PIECES += [f"!!{tag} " for tag in ("int", "float", "bool", "set", "binary", "timestamp", "map", "omap")]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(_YAML_PIECES), max_size=8).map("".join), st.sampled_from([".yaml", ".json"]))
def test_any_data_file_gives_plain_data_or_an_input_error(tmp_path, text, suffix):
    whole = f"env_cfg: {text}" if suffix == ".yaml" else f'{{"env_cfg": {text}}}'
    with contextlib.suppress(InputError):
        assert json.dumps(load_config(write(tmp_path, f"c{suffix}", whole)))
