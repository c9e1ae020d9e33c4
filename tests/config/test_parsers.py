"""Overrides, placeholders and sizes: known answers, and fuzzing."""

import contextlib
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrl.config.load import load_config
from pyrl.config.overrides import parse_value
from pyrl.config.placeholders import evaluate, placeholder_values, resolve_placeholders
from pyrl.config.schema import parse_bytes
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec, EnvSpec


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2e4", 20000.0),
        ("int(2e4)", 20000),
        ("-3", -3),
        ("20_000", 20000),
        ("100_0000", 1000000),
        ("1_000.5e1", 10005.0),
        ("1__0", "1__0"),
        ("007", "007"),
        ('"7"', "7"),
        ("TRUE", True),
        ("None", None),
        ("eval", "eval"),
        ("PickCube-v0", "PickCube-v0"),
        ("my dir/it's.h5", "my dir/it's.h5"),
        ("a.h5,b.h5", ["a.h5", "b.h5"]),
        ("[a.h5]", ["a.h5"]),
        ("['a,b', 512 + agent_shape]", ["a,b", "512 + agent_shape"]),
        ("[(1,2),[3],()]", [(1, 2), [3], ()]),
        ("dict(num=5, x={'y': [1]})", {"num": 5, "x": {"y": [1]}}),
        ("__import__('os').getpid()", "__import__('os').getpid()"),
        ("(a)(b)", "(a)(b)"),
        ("", ""),
    ],
)
def test_override_values(text, value):
    parsed = parse_value(text, "key")
    assert parsed == value and type(parsed) is type(value)


def test_an_existing_path_is_never_split(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "a,b [1].h5").touch()
    for text in (str(path), "~/a,b [1].h5", "~/a,b*.h5"):
        assert parse_value(text, "key") == text
    assert parse_value("~/a,c*.h5", "key") == ["~/a", "c*.h5"]


def test_a_list_that_the_shell_cut_at_its_spaces_is_one_value():
    options = ["env_cfg.sizes=[[1,", "2],", "3]", "seed=1"]
    assert load_config({}, options) == {"env_cfg": {"sizes": [[1, 2], 3]}, "seed": 1}


def test_overrides_index_lists_merge_dicts_and_the_last_wins():
    cfg = {"env_cfg": {"sizes": [1, 2], "none": None, "d": {"a": 1}}}
    options = ["env_cfg.sizes.1=5", "env_cfg.none.a=1", "env_cfg.d=dict(b=2)", "seed=1", "seed=2"]
    assert load_config(cfg, options) == {
        "env_cfg": {"sizes": [1, 5], "none": {"a": 1}, "d": {"a": 1, "b": 2}},
        "seed": 2,
    }
    assert cfg["env_cfg"]["sizes"] == [1, 2]


@pytest.mark.parametrize(
    "option",
    ["seed", "=1", "a..b=1", "env_cfg.sizes.9=1", "env_cfg.sizes.0.a=1", "seed=" + "[" * 99 + "]" * 99],
)
def test_bad_overrides(option):
    with pytest.raises(InputError, match="--cfg-options"):
        load_config({"env_cfg": {"sizes": [1]}}, [option])


_words = st.text(
    st.characters(whitelist_categories=["L", "N"], whitelist_characters=" ,.[]()=:-"), max_size=8
)
_scalars = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e30, 1e30) | _words
_values = st.recursive(
    _scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner)
)


@given(_values)
def test_python_literals_read_back(value):
    assert parse_value(repr(value), "key") == value


_pieces = [
    *"[](){},:='\" .-+*/%0179e_\\\n\0é",
    "dict(",
    "int(",
    "None",
    "agent_shape",
    "image_size",
    "GB",
    "iB",
    "**",
]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(_pieces), max_size=14).map("".join))
def test_any_text_gives_a_value_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert "env_cfg" in load_config({}, [f"env_cfg.x={text}"])
    with warnings.catch_warnings(record=True) as emitted, contextlib.suppress(InputError):
        warnings.simplefilter("always")
        assert isinstance(evaluate(text, {"agent_shape": 3, "image_size": [4, 5]}, "key"), (int, float, list))
    assert not emitted
    with contextlib.suppress(InputError):
        assert parse_bytes(text, "key") > 0


_operators = st.sampled_from(["+", "-", "*", "/", "//", "%"])
_arithmetic = st.recursive(
    st.sampled_from(["agent_shape", "image_size[1]", "2", "7", "0.5"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} {} {}", "({}{}{})", "-{} {} {}"]), inner, _operators, inner
    ),
    max_leaves=6,
)


@given(_arithmetic)
def test_placeholder_arithmetic_is_pythons(text):
    values = {"agent_shape": 3, "image_size": [4, 5]}
    try:
        expected = eval(text, dict(values))
    except ZeroDivisionError:
        with pytest.raises(InputError):
            evaluate(text, values, "key")
    else:
        assert evaluate(text, values, "key") == expected


@pytest.mark.parametrize(
    "text", ["1if agent_shape else 2", r"agent_shape + '\d'", "-" * 180 + "x", "(" * 199]
)
def test_odd_placeholders_give_an_error_and_no_warning(text, recwarn):
    with pytest.raises(InputError):
        evaluate(text, {"agent_shape": 3}, "key")
    assert not recwarn.list


@given(st.integers(1, 10**5), st.sampled_from(["", " "]), st.integers(0, 3), st.booleans(), st.booleans())
def test_sizes_read_back(count, space, power, binary, lower):
    unit = ["", "K", "M", "G"][power] + "i" * (binary and power > 0) + "B"
    text = f"{count}{space}{unit.lower() if lower else unit}"
    assert parse_bytes(text, "key") == count * (1024 if binary else 1000) ** power


@pytest.mark.parametrize("text", ["2", "2G", "1,5GB", "-1GB", "0GB", "2GB extra", "1e3MB", "infGB"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(InputError, match="such as '2GB'"):
        parse_bytes(text, "key")


CLOUD = EnvSpec(
    {
        "xyz": ArraySpec((9, 3), "float32"),
        "rgb": ArraySpec((9, 3), "uint8"),
        "state": ArraySpec((30,), "float32"),
    },
    (-1.0,) * 7,
    (1.0,) * 7,
)


def test_placeholders():
    section = {
        "spec": ["512 + agent_shape", "action_shape * 2", "(pcd_all_channel + 2) / 2"],
        "type": "obs_shape",
    }
    assert resolve_placeholders(section, CLOUD, "cfg") == {"spec": [542, 14, 4], "type": "obs_shape"}


def test_every_placeholder_has_the_references_value():
    def values(**shapes):
        obs = {key: ArraySpec(shape, "float32") for key, shape in shapes.items()}
        found = placeholder_values(EnvSpec(obs, (-1.0,) * 7, (1.0,) * 7))
        assert found.pop("critic_state_shape") == 0  # pyrl's own
        return found

    assert values(state=(51,)) == dict(action_shape=7, obs_shape=51, agent_shape=51)
    assert values(xyz=(9, 3), rgb=(9, 3), seg=(9, 2), agent=(4,)) == dict(
        action_shape=7, agent_shape=4, pcd_xyz_channel=3, pcd_xyz_rgb_channel=6, pcd_all_channel=8, num_objs=2
    )
    assert values(rgb=(6, 48, 64), depth=(2, 48, 64), segs=(2, 48, 64), state=(38,)) == dict(
        action_shape=7, agent_shape=38, image_size=[48, 64], num_pixels=3072, num_images=1, image_channels=8
    )


def test_an_override_is_never_run(tmp_path):
    text = f"open({str(tmp_path / 'ran')!r}, 'w')"
    cfg = load_config({}, [f"env_cfg.x={text}", f"env_cfg.y=int({text})", "eval_cfg.sample_mode=eval"])
    assert (cfg["env_cfg"]["x"], cfg["eval_cfg"]["sample_mode"]) == (text, "eval")
    with pytest.raises(InputError):
        resolve_placeholders({"width": f"{text}.write('') + agent_shape"}, CLOUD, "cfg")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["obs_shape", "agent_shape ** 9", "print(agent_shape)", "agent_shape / 0"])
def test_bad_placeholders_name_their_key(text):
    with pytest.raises(InputError, match=r"cfg\.spec\.0"):
        resolve_placeholders({"spec": [text]}, CLOUD, "cfg")


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2 * 10**9), ("1.5 MiB", 3 * 2**19), ("10b", 10), (2e3, 2000)]
)
def test_sizes(text, size):
    assert parse_bytes(text, "key") == size
