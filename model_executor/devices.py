"""Takes this rank's device."""

import os
from importlib.util import find_spec

import torch

from distributed.errors import StartupError
from model_executor.config import ExecutorConfig
from model_executor.kernels.reference.suite import Kernels
from model_executor.splitting import nearest_workable


def select_device(config: ExecutorConfig, rank: int) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if not visible:
        raise StartupError("--device cuda was asked for, but torch sees no GPU; use --device cpu")
    if max(config.gpu_ids) >= visible:
        shared = ",".join(
            str(index * visible // len(config.gpu_ids)) for index in range(len(config.gpu_ids))
        )
        raise StartupError(
            f"the ranks need GPUs {sorted(set(config.gpu_ids))}, but only {visible} can be seen; "
            f"{nearest_workable(config.models, config.topology, visible)}; "
            f"or keep them, with --gpu-ids {shared}"
        )
    return torch.device("cuda", config.gpu_ids[rank])


def activate(device: torch.device, local_ranks: int) -> Kernels:
    """Make `device` this process's own, and return the kernels that run on it."""
    if device.type == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // local_ranks, 1))
        return Kernels()
    for package in ("triton", "flashinfer"):
        if find_spec(package) is None:
            raise StartupError(
                f"CUDA needs {package}: install the `cuda` extra, or use --device cpu"
            )
    torch.set_num_threads(1)
    torch.cuda.set_device(device)
    # The default stream cannot be captured, and a second stream would cost cuBLAS a workspace.
    torch.cuda.set_stream(torch.cuda.Stream(device))
    from model_executor.kernels.triton.suite import TritonKernels

    return TritonKernels()
