"""`python -m benchmark.offline`: wall time for fixed workloads on the in-process engine."""

import argparse
import json
import random
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmark import suite
from benchmark.gpu_memory import watch_peak_memory
from runtime import Engine, RequestError, StartupError

ENGINE_FLAGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "context_length": 4096,
    "max_running_requests": 256,
}
TOKEN_IDS = range(100, 50_000)
WARM_UP_OUTPUT_TOKENS = 8


def time_once(
    engine: Engine, workload: suite.Workload, ids: range, rng: random.Random, most_output: int
) -> float:
    """Milliseconds from submitting to holding every result. Fresh prompts keep the cache cold."""
    prompts = [rng.choices(ids, k=length) for length, _ in workload.requests]
    lengths = [min(length, most_output) for _, length in workload.requests]
    params = [
        {"max_new_tokens": length, "temperature": workload.temperature, "ignore_eos": True}
        for length in lengths
    ]
    start = time.perf_counter()
    results = engine.generate(input_ids=prompts, sampling_params=params)
    elapsed = time.perf_counter() - start
    if [len(result["output_ids"]) for result in results] != lengths:
        raise RuntimeError("the engine returned other output lengths than were asked for")
    return elapsed * 1000


def measure_model(model: str, names: list[str], flags: dict[str, Any], seed: int) -> dict[str, Any]:
    rng, workloads, baseline = (
        random.Random(seed),
        suite.workloads(),
        suite.baselines().get(model, {}),
    )
    cells = {}
    start = time.perf_counter()
    with watch_peak_memory() as peak, Engine(suite.model_path(model), **flags) as engine:
        startup_s = time.perf_counter() - start
        info = engine.server_info()
        ids = range(TOKEN_IDS.start, min(TOKEN_IDS.stop, info["vocab_size"]))
        for name in names:
            workload = workloads[name]
            time_once(engine, workload, ids, rng, WARM_UP_OUTPUT_TOKENS)
            runs = [
                time_once(engine, workload, ids, rng, sys.maxsize) for _ in range(workload.repeats)
            ]
            cells[name] = {"ms": statistics.median(runs), "runs_ms": runs}
            if name in baseline:
                cells[name] |= {
                    key: getattr(baseline[name], key) for key in suite.Baseline.__struct_fields__
                }
            print(f"{model} {name}: {cells[name]['ms']:,.1f} ms", file=sys.stderr, flush=True)
    return {
        "device": peak.gpu if info["device"] == "cuda" else "cpu",
        "startup_s": startup_s,
        "kv_tokens": info["total_kv_tokens"],
        "vllm_kv_tokens": suite.vllm_kv_tokens().get(model),
        "peak_memory_fraction": peak.fraction if info["device"] == "cuda" else None,
        "workloads": cells,
    }


def print_model(model: str, result: dict[str, Any]) -> None:
    def number(value: float | None, style: str = ",.1f") -> str:
        return "-" if value is None else format(value, style)

    table = Table(title=Text(f"{model} on {result['device']}"))
    for heading in ("workload", "ours, ms", "vLLM, ms", "speed-up", "target, ms", "roofline, ms"):
        table.add_column(heading, justify="left" if heading == "workload" else "right")
    for name, cell in result["workloads"].items():
        vllm = cell.get("vllm_ms")
        speed_up = number(vllm and vllm / cell["ms"], ".2f")
        others = (number(cell.get(key)) for key in ("target_ms", "roofline_ms"))
        table.add_row(name, number(cell["ms"]), number(vllm), speed_up, *others)
    Console().print(table)
    print(
        f"KV pool {result['kv_tokens']:,} tokens (vLLM {number(result['vllm_kv_tokens'], ',')}), "
        f"peak memory {number(result['peak_memory_fraction'], '.1%')}, "
        f"start-up {result['startup_s']:.1f} s",
        flush=True,
    )


def _engine_flag(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    return name.replace("-", "_"), value if has_value else True


def main() -> None:
    shapes, workloads = list(suite.baselines()), list(suite.workloads())
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.offline",
        description="Time fixed workloads on random weights. The vLLM figures are an H100's.",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=shapes,
        help=f"{', '.join(shapes)}, or any folder or hub name",
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--output", type=Path, default=Path("offline.json"), help="the JSON report")
    parser.add_argument("--seed", type=int, default=0, help="for the prompts")
    parser.add_argument(
        "--flag",
        type=_engine_flag,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a server flag to change, such as tp-size=2; may be repeated",
    )
    options = parser.parse_args()
    flags = ENGINE_FLAGS | dict(options.flag)
    report: dict[str, Any] = {"torch": version("torch"), "flags": flags, "models": {}}
    try:
        options.output.touch()  # Fail now, not after the measurements.
        for model in options.models:
            report["models"][model] = measure_model(model, options.workloads, flags, options.seed)
            options.output.write_text(json.dumps(report, indent=1) + "\n")
            print_model(model, report["models"][model])
    except (OSError, RequestError, StartupError) as error:
        sys.exit(f"error: {error}")
    print(f"vLLM's figures were measured on an H100 80GB. Wrote {options.output}")


if __name__ == "__main__":
    main()
