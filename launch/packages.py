"""This project's own packages."""

from importlib.util import find_spec
from pathlib import Path

SERVER_PACKAGES = (
    "distributed",
    "graph_runner",
    "launch",
    "model_executor",
    "runtime",
    "scheduler",
)


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
