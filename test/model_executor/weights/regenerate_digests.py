"""Prints `DIGESTS` of test_quantized_formats.py, from the packages that define those formats.

Their pins conflict with ours, so they are installed apart. From the repository's root:

    pip install --no-deps --target oracles auto-gptq==0.7.1 autoawq==0.2.9 nvidia-modelopt==0.49.0
    pip install --target oracles omegaconf 'pulp<4' nvidia-ml-py scipy
    PYTHONPATH=.:test/support python test/model_executor/weights/regenerate_digests.py oracles
"""

import runpy
import sys
from pathlib import Path

import torch
from test_quantized_formats import SHAPE, digest, drawn

OUTPUTS, INPUTS = SHAPE


def by_auto_gptq(packages, tensors, group):
    source = packages / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py"
    layer = runpy.run_path(source)["QuantLinear"](4, group, INPUTS, OUTPUTS, bias=False)
    layer.load_state_dict(tensors)
    return layer(torch.eye(INPUTS, dtype=torch.float16)).T


def by_autoawq(packages, tensors):
    dequantize = runpy.run_path(packages / "awq/utils/packing_utils.py")["dequantize_gemm"]
    return dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, 32).T


def by_modelopt(packages, tensors):
    sys.path.append(str(packages))
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    return NVFP4QTensor(torch.Size(SHAPE), torch.float32, tensors["weight"]).dequantize(
        scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print("gptq", digest(by_auto_gptq(folder, drawn("gptq")[0], 32)))
    print("gptq_rows", digest(by_auto_gptq(folder, drawn("gptq_rows")[0], -1)))
    print("awq", digest(by_autoawq(folder, drawn("awq")[0])))
    print("nvfp4", digest(by_modelopt(folder, drawn("nvfp4")[0])))
