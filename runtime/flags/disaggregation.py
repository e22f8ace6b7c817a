"""Checks that a model and the other flags allow `--disaggregation-mode`."""

from argparse import Namespace
from importlib.util import find_spec

from distributed.errors import StartupError
from model_executor.specs.model import ModelSpec

EXCLUDED_FLAGS = ("enable_memory_saver", "enable_return_routed_experts")


def check_disaggregation(flags: Namespace, model: ModelSpec) -> None:
    mode = f"--disaggregation-mode {flags.disaggregation_mode}"
    if model.has_slot_state or model.canvas:
        kind = "is a diffusion model" if model.canvas else "keeps recurrent state for each request"
        raise StartupError(f"{mode} cannot move the state of {flags.model_path} yet: it {kind}")
    on_decode = ("enable_hierarchical_cache",) * (flags.disaggregation_mode == "decode")
    for name in (*EXCLUDED_FLAGS, *on_decode):
        if getattr(flags, name):
            raise StartupError(f"{mode} does not work with --{name.replace('_', '-')}")


def require_nixl() -> None:
    if find_spec("nixl") is None:
        raise StartupError("--disaggregation-mode needs NIXL: install the `nixl` extra")
