"""What users touch. The names exported here are public."""

from typing import TYPE_CHECKING, Any

from distributed.errors import StartupError
from runtime.errors import RequestError

if TYPE_CHECKING:
    from runtime.engine import Engine

__version__ = "0.1.0"
__all__ = ["Engine", "RequestError", "StartupError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and the ranks do not pay for it.
    if name == "Engine":
        from runtime.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
