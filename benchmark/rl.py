"""`python -m benchmark.rl`: releasing and resuming a GPU's memory, and updating the weights."""

import argparse
import json
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmark.features import step_ms
from benchmark.gpu_memory import used_gib
from benchmark.suite import ENGINE_FLAGS, model_path
from runtime import Engine, RequestError, StartupError

BFLOAT16_ONE = 0x3F80
NOISE_VALUES = 2**24 + 1  # Odd, so that a matrix's rows do not repeat.


def write_checkpoint(model: str, folder: Path) -> int:
    """Random bfloat16 weights under transformers' names, and their size. It holds none whole."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).state_dict()
    header, size = {}, 0
    for name, tensor in tensors.items():
        span = size, size + 2 * tensor.numel()
        header[name], size = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": span}, span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = np.random.default_rng(0).standard_normal(NOISE_VALUES, np.float32) * np.float32(0.02)
    matrix = (noise.view(np.uint32) >> 16).astype(np.uint16)
    ones = np.full_like(matrix, BFLOAT16_ONE)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            for left in range(tensor.numel(), 0, -NOISE_VALUES):
                file.write((matrix if tensor.dim() > 1 else ones)[:left].data)
    return size


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(engine: Engine, folder: Path, others_gib: float, batch: int) -> dict[str, Any]:
    """`others_gib` is the GPU memory that was in use before the engine started."""
    greedy = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    answer = partial(engine.generate, input_ids=[1, 2, 3], sampling_params=greedy)
    update = partial(engine.update_weights_from_disk, folder)
    report = {"first_update_s": seconds(update)}
    before = answer()["output_ids"]
    report["decode_ms_before"] = step_ms(engine, batch, 16, {})
    report["serving_gib"] = used_gib() - others_gib
    report["release_s"] = seconds(engine.release_memory_occupation)
    report["released_gib"] = used_gib() - others_gib
    if report["serving_gib"] > 0:
        report["freed_fraction"] = 1 - report["released_gib"] / report["serving_gib"]
    report["resume_s"] = seconds(engine.resume_memory_occupation)
    report["update_s"] = seconds(update)
    is_same = answer()["output_ids"] == before
    report["decode_ms_after"] = step_ms(engine, batch, 16, {})
    return {name: round(value, 3) for name, value in report.items()} | {"same_answer": is_same}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.rl", description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape, folder or hub name")
    parser.add_argument("--batch", type=int, default=8, help="of the timed decode steps")
    options = parser.parse_args()
    path, others_gib = model_path(options.model), used_gib()
    flags: dict[str, Any] = ENGINE_FLAGS | {"enable_memory_saver": True, "log_level": "warning"}
    try:
        with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as writer:
            written = writer.submit(write_checkpoint, path, Path(folder))
            with Engine(path, **flags) as engine:
                report = {"checkpoint_gb": round(written.result() / 1e9, 2)}
                report |= measure(engine, Path(folder), others_gib, options.batch)
    except (OSError, RequestError, StartupError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
