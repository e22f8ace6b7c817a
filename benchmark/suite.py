"""The benchmark's model shapes, workloads and baselines, from the files in `data/`."""

from pathlib import Path
from typing import Any

import msgspec

DATA = Path(__file__).parent / "data"
ENGINE_FLAGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "context_length": 4096,
    "max_running_requests": 256,
}
WARM_UP_OUTPUT_TOKENS = 8
SHORT_PROMPT_TOKENS = 16


class Workload(msgspec.Struct, frozen=True):
    temperature: float
    repeats: int
    requests: list[tuple[int, int]]  # Prompt tokens and output tokens.
    # How many prompts keep their length in the warm-up. None is all of them.
    whole_warm_up_prompts: int | None = None

    def warm_up(self) -> "Workload":
        """A workload of as many requests with short answers, to reach the same batch size."""
        whole = self.whole_warm_up_prompts or len(self.requests)
        requests = [
            (prompt if index < whole else SHORT_PROMPT_TOKENS, min(output, WARM_UP_OUTPUT_TOKENS))
            for index, (prompt, output) in enumerate(self.requests)
        ]
        return Workload(self.temperature, 1, requests)


class Suite(msgspec.Struct, frozen=True):
    """Workloads, the flags that they run with, and another engine's times for them."""

    name: str
    flags: dict[str, Any]
    workloads: dict[str, Workload]
    baselines: dict[str, dict[str, dict[str, float]]]  # By model shape, workload and figure.
    baseline_engine: str
    baseline_note: str

    @property
    def baseline_key(self) -> str:
        return f"{self.baseline_engine.lower()}_ms"


def _read(name: str) -> Any:
    return msgspec.json.decode((DATA / name).read_bytes())


def _rank_workloads() -> dict[str, Workload]:
    workloads = {"decode-1": Workload(0, 1, [(512, 200)])}
    for name, count, prompt in (("32x8k", 32, 8192), ("128x2k", 128, 2048)):
        # Three full prefill steps: one alone, and two beside decodes, which split a prompt.
        whole = 3 * 8192 // prompt
        workloads[f"prefill-{name}"] = Workload(0, 1, [(prompt, 1)] * count, whole)
        workloads[f"total-{name}"] = Workload(0, 1, [(prompt, 257)] * count, whole)
    return workloads


SMALL = Suite(
    name="small",
    flags=ENGINE_FLAGS,
    workloads=msgspec.convert(_read("workloads.json"), dict[str, Workload]),
    baselines=_read("baseline.json"),
    baseline_engine="vLLM",
    baseline_note="vLLM's figures were measured on an H100 80GB.",
)
RANK = Suite(
    name="rank",
    flags=ENGINE_FLAGS
    | {"context_length": 32_768, "max_running_requests": 128, "max_total_tokens": 300_000},
    workloads=_rank_workloads(),
    baselines=_read("rank_baseline.json"),
    baseline_engine="SGLang",
    baseline_note="SGLang's figures are version 0.5.17's on an H100 80GB, with no prefill graphs "
    "and no expert tiles tuned for these shapes, other than gpt-oss's.",
)
SUITES = {suite.name: suite for suite in (SMALL, RANK)}


def suite_of(model: str) -> Suite:
    return RANK if model in RANK.baselines else SMALL


def vllm_kv_tokens() -> dict[str, int]:
    return msgspec.convert(_read("vllm_kv_tokens.json"), dict[str, int])


def model_path(name: str) -> str:
    """A shipped shape's folder. Any other name is a folder or hub name already."""
    shapes = {path.parent.name: str(path.parent) for path in DATA.glob("*/*/config.json")}
    return shapes.get(name, name)
