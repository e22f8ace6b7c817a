"""`--config`: a YAML file of flags."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from distributed.errors import StartupError


def read_flag_file(path: str, text_flags: Container[str]) -> dict[str, Any]:
    """By keyword. Values stay as written, since YAML would read `1.10` and `0755` as other numbers.

    `true`, `off` and their like are truth values, except for one of `text_flags`.
    """
    try:
        loader = yaml.SafeLoader(Path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold `flag: value` lines")
        flags: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value).removeprefix("--").replace("-", "_")
            if name in flags or name in ("config", "help"):
                raise ValueError(f"line {key.start_mark.line + 1} cannot set {key.value!r} again")
            flags[name] = _value(loader, node, is_text=name in text_flags)
        return flags
    except (OSError, TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"--config {path}: {' '.join(str(error).split())}") from error


def _value(loader: yaml.SafeLoader, node: yaml.Node, is_text: bool) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item, is_text) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return json.dumps(loader.construct_object(node, deep=True))
    if node.tag.endswith(":null") or (node.tag.endswith(":bool") and not is_text):
        return loader.construct_object(node)
    return node.value
