import logging
import pickle
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import AfterValidator, Field, field_validator, model_validator

from pyrl.config.schema import (
    Bytes,
    Cfg,
    Count,
    Fraction,
    PositiveCount,
    Section,
    check_value,
    construct,
    invalid,
    no_effect,
    within,
)
from pyrl.errors import InputError


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2.5, int),
        (True, int),
        ("3", int),
        (0, PositiveCount),
        (1.1, Fraction),
        (float("nan"), float),
        (2, bool),
        (1e30, int),
    ],
)
def test_wrong_values(value, kind):
    with pytest.raises(InputError, match="key is .*, but must be"):
        check_value(value, kind, "key")


def test_whole_floats_and_yaml_exponents_are_counts():
    assert [check_value(value, PositiveCount, "key") for value in (2e4, "2e4")] == [20000, 20000]


def test_every_mistake_of_a_section_is_reported_at_once():
    def factory(needed: int, gamma: Fraction = 0.9, mode: Literal["a", "b"] = "a"):
        raise AssertionError("must not be built")

    with pytest.raises(InputError) as caught:
        construct(factory, {"gama": 0.5, "mode": "c"}, "agent_cfg")
    for part in ("3 problems", "Did you mean 'gamma'", "'a' or 'b'", "agent_cfg.needed is missing"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (1, bool, True),
        (1, bool | float, 1.0),
        (True, bool | float, True),
        (2.0, int | float, 2),
        (2, float | int, 2.0),
        ("2e4", str | int, "2e4"),
        (np.int64(3), int, 3),
        ((1, 2e1), list[int], [1, 20]),
        ([1, 2], tuple[int, ...], (1, 2)),
        (2e1, int | np.ndarray, 20),
        ("a.h5", Path, "a.h5"),
        ({"a": 0.5}, dict[str, int], {"a": 0.5}),
        (1, Annotated[int, {"help": "unhashable"}], 1),
        ("2GB", Bytes | None, 2 * 10**9),
    ],
)
def test_accepted_values(value, kind, expected):
    assert repr(check_value(value, kind, "key")) == repr(expected)


def test_annotations_that_cannot_be_evaluated_admit_anything():
    def network(width: "a number of channels", norm: "np.Absent"):  # noqa: F722
        return width, norm

    assert construct(network, dict(width="wide", norm=3), "nn_cfg") == ("wide", 3)


class Schedule(Section):
    IGNORED_KEYS = {"verbose": "pyrl logs it anyway"}
    REFUSED_KEYS = {"horizon": "there is none"}

    type: Literal["linear", "constant"] = "linear"
    final: Fraction = 0.0

    @model_validator(mode="after")
    def _check(self):
        if self.type == "constant":
            no_effect("final", because="the value is constant")
        elif self.final == 1:
            raise invalid("final", "is 1. Use type='constant'.")
        return self


class Base(Section):
    gamma: Fraction = 0.9
    schedule: Schedule | None = None
    compile: bool = False


class Derived(Base):
    gamma: Fraction = 0.5
    copies: int = Field(1, ge=1, le=9)
    sizes: dict[str, Count] = Field(default_factory=dict)
    wandb: Cfg | bool = False
    path: Path | None = None
    twice: Annotated[int, AfterValidator(lambda value: 2 * value)] = 0

    @field_validator("copies")
    @classmethod
    def _odd(cls, value):
        if value % 2 == 0:
            raise ValueError("it must be odd")
        return value


def test_a_section_is_inherited_nested_frozen_and_pickled():
    cfg = dict(compile=1, copies=3.0, schedule=dict(final=0.5), sizes=dict(a="2e4"), path="a", twice=2)
    parsed = pickle.loads(pickle.dumps(Derived.parse(cfg, "agent_cfg")))
    assert (parsed.gamma, parsed.schedule, parsed.sizes) == (0.5, Schedule(final=0.5), {"a": 20000})
    assert repr((parsed.compile, parsed.copies, parsed.path, parsed.twice)) == repr((True, 3, Path("a"), 4))
    assert parsed.model_fields_set == cfg.keys()
    assert parsed.model_dump()["schedule"] == {"type": "linear", "final": 0.5}
    with pytest.raises(ValueError, match="frozen"):
        parsed.gamma = 0


def test_a_section_reports_every_problem_under_its_full_key():
    cfg = dict(gamma=7, compil=True, copies=10, schedule=dict(horizon=2, final=True), sizes=dict(a=-1))
    with pytest.raises(InputError) as caught, within("outer", {}):
        Derived.parse(cfg, "agent_cfg")
    assert str(caught.value).replace("outer.agent_cfg.", "@").split("\n  - ") == [
        "6 problems:",
        "@gamma is 7, but must be a finite number, at least 0 and at most 1.",
        "@compil is not a known key of Derived. Did you mean 'compile'?",
        "@copies is 10, but must be a whole number, at least 1 and at most 9.",
        "@schedule.horizon is not supported: there is none.",
        "@schedule.final is True, but must be a finite number, at least 0 and at most 1.",
        "@sizes is {'a': -1}, but must be a dict (each value a whole number, at least 0).",
    ]


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (3, "agent_cfg is 3, but must be a dict."),
        (dict(schedule=3), "agent_cfg.schedule is 3, but must be a dict or None."),
        (dict(schedule=dict(final=1)), "agent_cfg.schedule.final is 1. Use type='constant'."),
        (dict(copies=2), "agent_cfg.copies is refused: it must be odd."),
    ],
)
def test_a_sections_own_checks_name_their_key(cfg, message):
    with pytest.raises(InputError) as caught:
        Derived.parse(cfg, "agent_cfg")
    assert str(caught.value) == message


def test_idle_keys_of_a_nested_section_are_logged_once(caplog):
    with caplog.at_level(logging.INFO):
        Base.parse(dict(schedule=dict(type="constant")), "agent_cfg")
        Base.parse(dict(schedule=dict(type="constant", final=0.5, verbose=True, horizon=None)), "agent_cfg")
    assert caplog.messages == [
        "agent_cfg.schedule.verbose has no effect: pyrl logs it anyway.",
        "agent_cfg.schedule.final has no effect: the value is constant.",
    ]


@pytest.mark.filterwarnings("ignore:Field name")
def test_keys_may_be_named_as_pydantics_methods():
    class Named(Section):
        copy: bool = False
        model_path: str = ""

    assert (Named.parse(dict(copy=1), "key").copy, Named().copy) == (True, False)
