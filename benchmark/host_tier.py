"""`python -m benchmark.host_tier`: what a prefix from the host saves, and what storing costs."""

import argparse
import random
import statistics
import sys
import time
from typing import Any

from benchmark.offline import TOKEN_IDS, add_flag_option, measure_model
from benchmark.suite import ENGINE_FLAGS, SMALL, model_path
from runtime import Engine, RequestError, StartupError
from runtime.flags.values import positive_int

REPEATS = 5
TAIL_TOKENS = 16  # What each prompt adds to its prefix.


def first_token_ms(model: str, length: int, flags: dict[str, Any]) -> dict[str, float]:
    """By where the prefix comes from. The pool holds one prompt, so the next one pushes it out."""
    room = length + 4 * TAIL_TOKENS
    flags = flags | {"context_length": room, "max_total_tokens": room}
    flags |= {"enable_hierarchical_cache": True, "hicache_ratio": 4}
    rng = random.Random(0)
    with Engine(model_path(model), **flags) as engine:
        ids = range(TOKEN_IDS.start, min(TOKEN_IDS.stop, engine.server_info()["vocab_size"]))

        def timed(prefix: list[int], source: str | None) -> float:
            prompt = prefix + rng.choices(ids, k=TAIL_TOKENS)
            time.sleep(0.1)  # The last prompt's own stores end meanwhile.
            start = time.perf_counter()
            result: Any = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 1})
            elapsed = time.perf_counter() - start
            found = result["meta_info"]["cached_tokens_details"]
            if source and found[source] < 0.9 * length:
                raise RuntimeError(f"the prefix was to come from the {source}, but found {found}")
            return elapsed * 1000

        runs = []
        for _ in range(1 + REPEATS):  # The first round warms up.
            prefix = rng.choices(ids, k=length)
            computed = timed(prefix, None)
            timed(rng.choices(ids, k=length), None)
            runs.append((computed, timed(prefix, "host"), timed(prefix, "device")))
    medians = map(statistics.median, zip(*runs[1:], strict=True))
    return dict(zip(("computed", "host", "device"), medians, strict=True))


def _run(options: argparse.Namespace) -> None:
    flags: dict[str, Any] = ENGINE_FLAGS | {"log_level": "warning"} | dict(options.flag)
    if options.only != "cost":
        ms = first_token_ms(options.model, options.prefix_tokens, flags)
        print(
            f"first token on {options.prefix_tokens:,} tokens: computed {ms['computed']:.1f} ms, "
            f"from the host {ms['host']:.1f} ms ({ms['computed'] / ms['host']:.1f} times sooner), "
            f"from the device {ms['device']:.1f} ms",
            flush=True,
        )
    if options.only != "first-token":
        name = options.workload
        tiered = {"enable_hierarchical_cache": True, "hicache_size": 40} | flags
        plain, stored = (
            measure_model(options.model, SMALL, [name], own, seed=0)["workloads"][name]["ms"]
            for own in (flags, tiered)
        )
        print(
            f"{name}: {plain:,.0f} ms without the host tier, {stored:,.0f} ms with it "
            f"({stored / plain - 1:+.1%})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.host_tier", description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape, folder or hub name")
    parser.add_argument("--prefix-tokens", type=positive_int, default=8192)
    parser.add_argument("--workload", choices=SMALL.workloads, default="mixed-256")
    parser.add_argument("--only", choices=["first-token", "cost"], help="default: both")
    add_flag_option(parser, example="hicache-write-policy=write_back")
    try:
        _run(parser.parse_args())
    except (RequestError, StartupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
