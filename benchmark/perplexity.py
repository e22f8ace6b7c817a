"""`python -m benchmark.perplexity`: what quantised weights and an FP8 cache cost a real model."""

import argparse
import math
import statistics
import sys

from benchmark.fp8 import SETTINGS
from benchmark.suite import DATA
from runtime import Engine, RequestError, StartupError

# The preface and first chapter of Mark Twain's The Adventures of Tom Sawyer (1876), from Project
# Gutenberg's edition. It is in the public domain.
TEXT = DATA / "tom-sawyer.txt"
FLAGS = {"max_total_tokens": 8192, "disable_cuda_graph": True, "log_level": "warning"}


def perplexity(engine: Engine, text: str) -> tuple[float, int]:
    """Over the text as one prompt, and how many tokens were scored."""
    result = engine.generate(text, {"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0)
    logprobs = [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]
    return math.exp(-statistics.fmean(logprobs)), len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--quantized",
        nargs="+",
        metavar="MODEL",
        help="quantised checkpoints of the model, to score in place of the FP8 settings",
    )
    options, text, first = parser.parse_args(), TEXT.read_text(encoding="utf-8"), None
    runs = [(name, options.model, flags) for name, flags in SETTINGS.items()]
    if options.quantized:
        runs[1:] = [(model, model, {}) for model in options.quantized]
    try:
        for name, model, flags in runs:
            with Engine(model, **FLAGS, **flags) as engine:
                value, tokens = perplexity(engine, text)
            first = first or value
            print(f"{name}: {value:.3f} ({value / first - 1:+.1%}) over {tokens:,} tokens")
    except (RequestError, StartupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
