"""The benchmark's model shapes, workloads and baseline, from the files in `data/`."""

from pathlib import Path

import msgspec

DATA = Path(__file__).parent / "data"


class Workload(msgspec.Struct, frozen=True):
    temperature: float
    repeats: int
    requests: list[tuple[int, int]]  # Prompt tokens and output tokens.


class Baseline(msgspec.Struct, frozen=True):
    vllm_ms: float
    target_ms: float
    roofline_ms: float


def workloads() -> dict[str, Workload]:
    return msgspec.json.decode((DATA / "workloads.json").read_bytes(), type=dict[str, Workload])


def baselines() -> dict[str, dict[str, Baseline]]:
    """By model shape, then by workload."""
    raw = (DATA / "baseline.json").read_bytes()
    return msgspec.json.decode(raw, type=dict[str, dict[str, Baseline]])


def vllm_kv_tokens() -> dict[str, int]:
    return msgspec.json.decode((DATA / "vllm_kv_tokens.json").read_bytes(), type=dict[str, int])


def model_path(name: str) -> str:
    """A shipped shape's folder. Any other name is a folder or hub name already."""
    shapes = {folder.name: str(folder) for folder in (DATA / "models").iterdir()}
    return shapes.get(name, name)
