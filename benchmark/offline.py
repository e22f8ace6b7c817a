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

from benchmark.display import number
from benchmark.gpu_memory import watch_peak_memory
from benchmark.suite import SMALL, SUITES, Suite, Workload, model_path, suite_of, vllm_kv_tokens
from runtime import Engine, RequestError, StartupError

TOKEN_IDS = range(100, 50_000)


def time_once(engine: Engine, workload: Workload, ids: range, rng: random.Random) -> float:
    """Milliseconds from submitting to holding every result. Fresh prompts keep the cache cold."""
    prompts = [rng.choices(ids, k=length) for length, _ in workload.requests]
    lengths = [length for _, length in workload.requests]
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


def measure_model(
    model: str, suite: Suite, names: list[str], flags: dict[str, Any], seed: int
) -> dict[str, Any]:
    rng = random.Random(seed)
    baseline = suite.baselines.get(model, {})
    cells = {}
    start = time.perf_counter()
    with watch_peak_memory() as peak, Engine(model_path(model), **flags) as engine:
        startup_s = time.perf_counter() - start
        info = engine.server_info()
        ids = range(TOKEN_IDS.start, min(TOKEN_IDS.stop, info["vocab_size"]))
        for name in names:
            workload = suite.workloads[name]
            time_once(engine, workload.warm_up(), ids, rng)
            runs = [time_once(engine, workload, ids, rng) for _ in range(workload.repeats)]
            cells[name] = {"ms": statistics.median(runs), "runs_ms": runs, **baseline.get(name, {})}
            print(f"{model} {name}: {cells[name]['ms']:,.1f} ms", file=sys.stderr, flush=True)
    return {
        "device": peak.gpu if info["device"] == "cuda" else "cpu",
        "startup_s": startup_s,
        "kv_tokens": info["total_kv_tokens"],
        "vllm_kv_tokens": vllm_kv_tokens().get(model),
        "peak_memory_fraction": peak.fraction if info["device"] == "cuda" else None,
        "workloads": cells,
        "suite": suite.name,
        "flags": flags,
    }


def print_model(model: str, suite: Suite, result: dict[str, Any]) -> None:
    table = Table(title=Text(f"{model} on {result['device']}"))
    theirs = f"{suite.baseline_engine}, ms"
    for heading in ("workload", "ours, ms", theirs, "speed-up", "target, ms", "roofline, ms"):
        table.add_column(heading, justify="left" if heading == "workload" else "right")
    for name, cell in result["workloads"].items():
        baseline = cell.get(suite.baseline_key)
        speed_up = number(baseline and baseline / cell["ms"], ".2f")
        others = (number(cell.get(key)) for key in ("target_ms", "roofline_ms"))
        table.add_row(name, number(cell["ms"]), number(baseline), speed_up, *others)
    Console().print(table)
    vllm_pool = f" (vLLM {result['vllm_kv_tokens']:,})" if result["vllm_kv_tokens"] else ""
    print(
        f"KV pool {result['kv_tokens']:,} tokens{vllm_pool}, "
        f"peak memory {number(result['peak_memory_fraction'], '.1%')}, "
        f"start-up {result['startup_s']:.1f} s",
        flush=True,
    )


def _engine_flag(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    return name.replace("-", "_"), value if has_value else True


def add_flag_option(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--flag",
        type=_engine_flag,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help=f"a server flag to change, such as {example}; may be repeated",
    )


def _parser() -> argparse.ArgumentParser:
    shapes = [shape for suite in SUITES.values() for shape in suite.baselines]
    workloads = dict.fromkeys(name for suite in SUITES.values() for name in suite.workloads)
    parser = argparse.ArgumentParser(
        prog="python -m benchmark.offline",
        description="Time fixed workloads on random weights. The baselines are an H100's.",
    )
    parser.add_argument(
        "--suite",
        choices=SUITES,
        help="the workloads, flags and baseline: small models against vLLM, or one rank's share "
        "of a large model against SGLang (default: rank for a rank shape, and otherwise small)",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=list(SMALL.baselines),
        help=f"{', '.join(shapes)}, llama-3.1-8b-int4, or any folder or hub name "
        "(default: the suite's shapes)",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=workloads,
        default=list(SMALL.workloads),
        help="default: the suite's",
    )
    parser.add_argument("--output", type=Path, default=Path("offline.json"), help="the JSON report")
    parser.add_argument("--seed", type=int, default=0, help="for the prompts")
    add_flag_option(parser, example="tp-size=2")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    chosen = SUITES.get(options.suite)
    # The parser's defaults are the small suite's. Another suite brings its own.
    models, named = options.models, options.workloads
    if chosen and models is parser.get_default("models"):
        models = list(chosen.baselines)
    if named is parser.get_default("workloads"):
        named = []
    suites = {model: chosen or suite_of(model) for model in models}
    for model, suite in suites.items():
        if missing := [name for name in named if name not in suite.workloads]:
            parser.error(f"{model} runs the {suite.name} suite, which has no {missing[0]}")
    flags = {model: suite.flags | dict(options.flag) for model, suite in suites.items()}
    report: dict[str, Any] = {"torch": version("torch"), "flags": flags[models[0]], "models": {}}
    try:
        options.output.touch()  # Fail now, not after the measurements.
        for model, suite in suites.items():
            names = named or list(suite.workloads)
            report["models"][model] = measure_model(model, suite, names, flags[model], options.seed)
            options.output.write_text(json.dumps(report, indent=1) + "\n")
            print_model(model, suite, report["models"][model])
    except (OSError, RequestError, StartupError) as error:
        sys.exit(f"error: {error}")
    notes = dict.fromkeys(suite.baseline_note for suite in suites.values())
    print(*notes, f"Wrote {options.output}")


if __name__ == "__main__":
    main()
