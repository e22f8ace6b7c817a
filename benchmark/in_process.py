"""A fixed-concurrency load on `Engine`, which shows what HTTP and streaming cost."""

import time
from collections.abc import Sequence
from typing import Any

from benchmark.prompts import Prompt, prompts_for, warm_up_prompts
from benchmark.settings import BenchmarkError, Load, Settings
from runtime import Engine, RequestError, StartupError


def in_process_tokens_per_s(flags: Sequence[str], settings: Settings, load: Load) -> float:
    """Output tokens a second for one batch call, of which the engine runs `concurrency` at once."""
    keywords = engine_keywords(flags)
    keywords.update(max_running_requests=load.concurrency, log_level="warning")
    prompts = prompts_for(settings, load)
    try:
        with Engine(**keywords) as engine:
            if settings.warm_up:
                _generate(engine, settings, warm_up_prompts(settings))
                engine.flush_cache()
            start = time.perf_counter()
            results = _generate(engine, settings, prompts)
            seconds = time.perf_counter() - start
    except (RequestError, StartupError) as error:
        raise BenchmarkError(f"in process: {error}") from error
    return sum(len(result["output_ids"]) for result in results) / seconds


def engine_keywords(flags: Sequence[str]) -> dict[str, Any]:
    """`--tp-size 2 --disable-radix-cache` as `tp_size="2", disable_radix_cache=True`."""
    given: dict[str, list[str]] = {}
    values: list[str] = []
    for word in flags:
        if word.startswith("--"):
            name, *values = word.removeprefix("--").split("=", 1)
            given["model_path" if name == "model" else name.replace("-", "_")] = values
        else:
            values.append(word)
    return {name: v[0] if len(v) == 1 else v or True for name, v in given.items()}


def _generate(engine: Engine, settings: Settings, prompts: list[Prompt]) -> Any:
    common = {"temperature": settings.temperature, "ignore_eos": settings.is_synthetic}
    params = [
        {
            "max_new_tokens": each.max_tokens or settings.output_tokens,
            **common,
            **settings.extra_body,
        }
        for each in prompts
    ]
    field = "text" if isinstance(prompts[0].prompt, str) else "input_ids"
    inputs: dict[str, Any] = {field: [each.prompt for each in prompts]}
    return engine.generate(sampling_params=params, **inputs)
