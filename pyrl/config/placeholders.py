"""Shape placeholders such as "512 + agent_shape", worked out without evaluating any code."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pyrl.errors import InputError, Problems, suggest
from pyrl.spaces import CRITIC_STATE, STATE, EnvSpec, as_stacked, cameras_to_stack

MAX_EXPRESSION_LENGTH = 200

NAMES = frozenset(
    ["action_shape", "obs_shape", "agent_shape", "critic_state_shape"]
    + ["pcd_xyz_channel", "pcd_xyz_rgb_channel", "pcd_all_channel", "num_objs"]
    + ["image_size", "num_pixels", "num_images", "image_channels"]
)
_MENTION = re.compile(rf"\b({'|'.join(sorted(NAMES))})\b")
# These hold names and paths, in which a placeholder's name is only text.
_TEXT_KEYS = (
    "type",
    "buffer_filenames",
    "pretrained",
    "teacher",
    "keys",
    "keys_map",
    "obs_keys",
    "split",
    "param_cfg",
)
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def placeholder_values(spec: EnvSpec) -> dict[str, Any]:
    """The placeholders that make sense for this observation, with their values."""
    shapes = {key: entry.shape for key, entry in spec.obs.items()}
    values: dict[str, Any] = {"action_shape": spec.num_choices or len(spec.action_low)}
    values["critic_state_shape"] = math.prod(shapes.pop(CRITIC_STATE, (0,)))
    if STATE in shapes or "agent" in shapes:
        values["agent_shape"] = math.prod(shapes[STATE if STATE in shapes else "agent"])
    if "xyz" in shapes:
        width = {key: shapes[key][-1] if key in shapes else 0 for key in ("xyz", "rgb", "seg")}
        values["pcd_xyz_channel"] = width["xyz"]
        values["pcd_xyz_rgb_channel"] = width["xyz"] + width["rgb"]
        values["pcd_all_channel"] = sum(width.values())
        values["num_objs"] = width["seg"]
    elif images := [shapes[key] for key in ("rgb", "depth", "seg") if len(shapes.get(key, ())) == 3]:
        values["image_size"] = list(images[0][1:])
        values["num_pixels"] = math.prod(images[0][1:])
        values["num_images"] = 1
        values["image_channels"] = sum(shape[0] for shape in images)
    else:
        values["obs_shape"] = sum(math.prod(shape) for shape in shapes.values())
        if cameras_to_stack(spec.obs):
            values = placeholder_values(replace(spec, obs=as_stacked(spec.obs)[0])) | values
    return values


def mentions_placeholder(value: Any) -> bool:
    return isinstance(value, str) and _MENTION.search(value) is not None


def resolve_placeholders(section: Any, spec: EnvSpec, where: str) -> Any:
    """A copy of a config section in which every string that mentions a placeholder is worked out."""
    values = placeholder_values(spec)
    problems = Problems()
    mentioned: set[str] = set()

    def resolve(item: Any, path: str) -> Any:
        if isinstance(item, Mapping):
            return {k: v if k in _TEXT_KEYS else resolve(v, f"{path}.{k}") for k, v in item.items()}
        if isinstance(item, (list, tuple)):
            return type(item)(resolve(entry, f"{path}.{index}") for index, entry in enumerate(item))
        if mentions_placeholder(item):
            mentioned.update(_MENTION.findall(item))
            with problems.gather():
                return evaluate(item, values, path)
        return item

    resolved = resolve(section, where)
    images = [key for key, entry in spec.obs.items() if len(entry.shape) == 3]
    if images and "image_size" not in values and mentioned & {"image_size", "image_channels"}:
        raise InputError(
            f"{where} reads one stack of images, but {', '.join(images):.200} are not colour pictures of one "
            "size. Choose some that are with obs_keys beside buffer_filenames, or use ChunkedBC, "
            "DiffusionPolicy or ACT, which give each an encoder."
        )
    problems.raise_if_any()
    return resolved


def evaluate(expression: str, values: Mapping[str, Any], where: str) -> Any:
    """Work out numbers, placeholders, + - * / // %, brackets and `image_size[0]`."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"{where} is longer than {MAX_EXPRESSION_LENGTH} characters. Shorten it.")
    try:
        with warnings.catch_warnings():
            # Python only warns of text such as "1if", and then raises a SyntaxError in its place.
            warnings.simplefilter("error")
            tree = ast.parse(expression.strip(), mode="eval")
        result = _evaluate_node(tree.body, values)
    except KeyError as missing:
        name = missing.args[0]
        remedy = f"It offers: {', '.join(sorted(values))}." if name in NAMES else suggest(name, values)
        raise InputError(
            f"{where} is {expression!r}, but this env's observation has no {name!r}. {remedy}"
        ) from None
    except (SyntaxError, ValueError, TypeError, IndexError, ArithmeticError, MemoryError):
        raise InputError(
            f"{where} is {expression!r}, which cannot be worked out. "
            "Use numbers, placeholders, brackets and + - * / // %."
        ) from None
    return int(result) if isinstance(result, float) and result.is_integer() else result


def _evaluate_node(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(id=name):
            return values[name]
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_node(operand, values)
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int() as index)):
            return values[name][index]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            operands = _evaluate_node(left, values), _evaluate_node(right, values)
            if not any(isinstance(operand, list) for operand in operands):
                return _OPERATORS[type(op)](*operands)
    raise ValueError(node)
