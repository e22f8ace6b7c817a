"""Compiles the kernels' real launches for GPUs that are not here, and prints what each needs.

It runs in a process of its own, since the other tests put Triton in its interpreter. By default it
takes the heaviest launches, and stops once their memory is allocated. With `--all`, it takes every
tile size and builds machine code, which takes many minutes.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import kernel_workloads as workloads
import torch
import triton
from gpus import A100, B200, L40S, RTX_5090
from triton import knobs
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver

from model_executor.kernels.triton.invariant import INVARIANT_TRITON_KERNELS as DETERMINISTIC
from model_executor.kernels.triton.suite import TRITON_KERNELS as USUAL

NAMES_WITH_DOTS = ("gemm", "attend", "per_head", "_blocks", "spread_streams")
PTX_VERSION = 87  # CUDA 12.8's, the first that knows all these GPUs.


def heaviest_cases(gpu):
    yield "experts", partial(workloads.experts, USUAL, tokens=4096)
    for heads in (16, 128):
        yield "MLA decode", partial(workloads.mla_decode, USUAL, heads=heads)
    yield "MLA prefill", partial(workloads.mla_prefill, USUAL)
    yield "GLM's MLA prefill", partial(workloads.mla_prefill, USUAL, nope=192, value=256)
    yield "delta net", partial(workloads.delta_net, USUAL)
    yield "attention", partial(workloads.attention, USUAL, dim=256, tile_tokens=1)
    yield "attention", partial(workloads.attention, USUAL, dim=512, tile_tokens=32)
    yield "compressed attention", partial(workloads.compressed_attention, USUAL, tokens=512)
    yield "deterministic attention", partial(workloads.attention, DETERMINISTIC, 256, 1)
    yield "deterministic MLP", partial(workloads.mlp, DETERMINISTIC, rows=64)
    if gpu.has_full_shared_memory:  # Other GPUs leave this to cuBLAS.
        yield "MLP", partial(workloads.mlp, USUAL, rows=128)
    if gpu.has_fp8_units:
        yield "FP8 experts", partial(workloads.experts, USUAL, tokens=4096, fp8=True)
        yield "FP8 MLA decode", partial(workloads.mla_decode, USUAL, heads=128, fp8=True)
        yield "FP8 MLP", partial(workloads.mlp, USUAL, rows=512, fp8=True)


def all_cases(gpu):
    formats = {"": False, "FP8 ": True} if gpu.has_fp8_units else {"": False}
    for mode, kernels in {"": USUAL, "deterministic ": DETERMINISTIC}.items():
        for prefix, fp8 in formats.items():
            case = mode + prefix
            for rows in (1, 64, 128, 256, 512, 1024, 4096):
                yield case + "experts", partial(workloads.experts, kernels, rows, fp8)
                yield case + "MLP", partial(workloads.mlp, kernels, rows, fp8)
            for heads in (16, 32, 128):
                yield case + "MLA decode", partial(workloads.mla_decode, kernels, heads, fp8=fp8)
            for dim in (64, 128, 256):
                for tokens in (1, 8, 32):
                    attention = partial(workloads.attention, kernels, dim, tokens, fp8=fp8)
                    yield case + "attention", attention
    yield "MLA prefill", partial(workloads.mla_prefill, USUAL)
    yield "streams", partial(workloads.streams, USUAL, rows=64)
    for prefix, fp8 in formats.items():
        for heads in (8, 64):
            attention = partial(workloads.compressed_attention, USUAL, 512, heads, fp8=fp8)
            yield prefix + "compressed attention", attention
    if gpu.has_fp8_units:
        yield "FP8 MLA heads", partial(workloads.mla_fp8_heads, USUAL)
    yield "float32 attention", partial(workloads.attention, USUAL, 256, 32, dtype=torch.float32)
    yield "float32 MLA decode", partial(workloads.mla_decode, USUAL, 128, dtype=torch.float32)
    yield "float32 delta net", partial(workloads.delta_net, USUAL, dtype=torch.float32)
    yield "float32 experts", partial(workloads.experts, USUAL, 4096, dtype=torch.float32)


def record_launches(gpu, target, work):
    """Run `work` as on `gpu`, and return what Triton would compile in place of launching it."""
    launches = []

    def note(*, fn, compile, **_):
        launches.append((fn.jit_function, compile))
        return True

    stand_in = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
    )
    driver.set_active(stand_in)
    knobs.runtime.jit_cache_hook = note
    with patch("model_executor.kernels.gpu.describe_gpu", return_value=gpu):
        work()
    return launches


def compile_launch(function, launch, target, fully):
    """The launch's bytes of shared memory, and its columns of tensor memory."""
    source = ASTSource(function, launch["signature"], launch["constants"], launch["configs"][0])
    options = {name: launch[name] for name in ("num_warps", "num_stages", "enable_fp_fusion")}
    if not fully:
        return allocate_memory(source, target, options)
    metadata = triton.compile(source, target, options).metadata
    return metadata.shared, metadata.tmem_size


def allocate_memory(source, target, options):
    """Run Triton's passes only as far as memory allocation, which is several times quicker."""
    backend = make_backend(target)
    options = backend.parse_options(options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    stages, metadata = {}, {"target": target, **vars(options)}
    backend.add_stages(stages, options, source.language)
    module = stages["ttgir"](stages["ttir"](module, metadata), metadata)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, PTX_VERSION)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate_memory")
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")


def main(everything):
    knobs.compilation.disable_line_info = True
    # Triton takes its default from here, so only a launch that asks for fusion has it.
    knobs.language.default_fp_fusion = False
    for gpu in (A100, L40S, RTX_5090, B200):
        major, minor = gpu.capability
        target, compiled = GPUTarget("cuda", 10 * major + minor, 32), set()
        for case, work in all_cases(gpu) if everything else heaviest_cases(gpu):
            for function, launch in record_launches(gpu, target, work):
                assert launch["enable_fp_fusion"], f"{function.__name__} lacks launch_options"
                # Only kernels with dots keep large tiles in shared memory.
                has_dots = any(word in function.__name__ for word in NAMES_WITH_DOTS)
                if not has_dots or launch["specialization_data"] in compiled:
                    continue
                compiled.add(launch["specialization_data"])
                shared, tensor = compile_launch(function, launch, target, fully=everything)
                row = {
                    "gpu": gpu.name,
                    "case": case,
                    "kernel": function.__name__,
                    "shared_bytes": shared,
                    "tensor_columns": tensor,
                }
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(everything="--all" in sys.argv)
