"""`--config`: a YAML file of flags."""

import json
from argparse import Action
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from distributed.errors import StartupError


def read_flag_file(path: str, actions: Mapping[str, Action]) -> tuple[dict[str, Any], list[str]]:
    """The file's flags by keyword, and what is wrong with its other lines.

    Values stay as text, because YAML would change the meaning of `1.10`, `0755` and `off`.
    """
    try:
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold `flag: value` lines")
        flags, faults, seen = {}, [], {actions["config"]}
        for key, node in root.value if root else ():
            name = str(key.value).removeprefix("--").replace("-", "_")
            line = f"line {key.start_mark.line + 1}"
            if (action := actions.get(name)) is None:
                faults.append(f"{line} names no flag")
            elif action in seen:
                faults.append(f"{line} cannot set {key.value!r} again")
            else:
                seen.add(action)
                flags[name] = _value(node, is_text=action.nargs not in (0, "*"))
                if flags[name] in (None, []) and action.dest.endswith("key"):
                    faults.append(
                        f"{line} leaves {key.value!r} blank (a key with # or & needs quotes)"
                    )
        return flags, faults
    except yaml.MarkedYAMLError as error:  # YAML's message may quote an API key from the file.
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"--config {path}: line {number} is not valid YAML") from error
    except (OSError, TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path}: {' '.join(str(error).split())}") from error


def _value(node: yaml.Node, is_text: bool) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, is_text) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return json.dumps(_as_json(node))
    if node.tag.endswith(":null") or (node.tag.endswith(":bool") and not is_text):
        return yaml.safe_load(node.value)
    return node.value


def _as_json(node: yaml.Node) -> Any:
    """A YAML node as JSON data. Bare words follow JSON's rules, as YAML takes `1e-5` for text."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_json(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        with suppress(ValueError):
            return json.loads(node.value)
    return _value(node, is_text=False)
