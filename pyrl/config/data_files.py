"""YAML and JSON configs, read strictly: no Python objects, and no key given twice."""

import json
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


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_integer)
_StrictLoader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_sequence)


def parse_data_config(text: str, path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            content = yaml.load(text, _StrictLoader)
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_NESTING} levels deep. Flatten it.") from None
    except (ValueError, yaml.YAMLError) as error:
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
