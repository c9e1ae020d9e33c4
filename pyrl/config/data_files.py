"""YAML and JSON configs, read strictly: no Python objects, and no key given twice."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from pyrl.config.limits import MAX_NESTING, to_plain
from pyrl.errors import InputError

SUFFIXES = (".yaml", ".yml", ".json")


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise double in length at every level.
        latest = {key.value if isinstance(key, yaml.ScalarNode) else key: (key, v) for key, v in node.value}
        node.value = list(latest.values())

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.lstrip("+-")
        if ":" in digits or (digits.startswith("0") and digits[1:2].isdigit()):
            raise ValueError(f"YAML would not read {node.value} as a decimal number; quote or rewrite it")
        return self.construct_yaml_int(node)

    def construct_tuple(self, node: yaml.SequenceNode) -> list[Any]:
        return self.construct_sequence(node)

    def construct_decimal(self, node: yaml.ScalarNode) -> float:
        if ":" in node.value:
            raise ValueError(f"YAML would read {node.value} in base 60; quote or rewrite it")
        return self.construct_yaml_float(node)


# To PyYAML, 3e-4 and None are text. Here they mean what they do in a Python config or an override.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][+-]?[0-9]+$|[+-]\.[0-9]+$"),
    None,
)
_StrictLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), None)
_StrictLoader.add_constructor("tag:yaml.org,2002:float", _StrictLoader.construct_decimal)
_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)
_StrictLoader.add_constructor("tag:yaml.org,2002:python/tuple", _StrictLoader.construct_tuple)


def parse_data_config(text: str, path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            content = yaml.load(text, _StrictLoader)
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_NESTING} levels deep. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{path}{line} cannot be read: {error.problem}. Mend the file.") from error
    except (ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError) as error:
        # PyYAML's constructors raise all of these on a value that does not suit its tag.
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}. Mend the file.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of sections, such as agent_cfg and env_cfg.")
    return to_plain(content, str(path))


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping
