"""Each stored format against the package that defines it, and what is refused of them."""

import hashlib
import json

import pytest
import torch
from in_process import config_for, start
from quantized_models import (
    GPTQ,
    STORED,
    fp8_config,
    int4_config,
    mxfp4,
    save_quantized_model,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from distributed.errors import StartupError
from model_executor.kernels.reference.suite import REFERENCE_KERNELS
from model_executor.specs.model import Naming
from model_executor.weights.formats.four_bit_spec import Mxfp4
from model_executor.weights.loader import IMPLEMENTATIONS
from model_executor.weights.methods.registry import read_scheme
from model_executor.weights.stored_tensors import open_checkpoint

MODULE, SHAPE = "model.layers.0.mlp.experts.0.up_proj", (96, 160)
SMALL = {"device": "cpu", "max_total_tokens": 64}
# auto-gptq, autoawq and nvidia-modelopt do not install beside current torch and transformers. Each
# digest is of the matrix that one made of `drawn(name)`, and regenerate_digests.py prints them.
# "gptq" and "awq" agree because they pack the same drawn matrix.
DIGESTS = {
    "gptq": "805fc3141ff3d27c",
    "gptq_rows": "3e7f5ae7acb1c6b8",
    "awq": "805fc3141ff3d27c",
    "nvfp4": "491237ac38ac8372",
}


def drawn(name):
    torch.manual_seed(0)
    return STORED[name].draw(SHAPE, 0.1)


def digest(matrix):
    without_negative_zeros = matrix.half().contiguous() + 0.0
    return hashlib.sha256(without_negative_zeros.numpy().tobytes()).hexdigest()[:16]


def unpacked(folder, weight_format, tensors, spans):
    tensors = {f"{MODULE}.{end}": one.contiguous() for end, one in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    shape, cpu = [len(span) for span in spans], torch.device("cpu")
    kind = IMPLEMENTATIONS[type(weight_format)]
    weight = kind.allocate(weight_format, shape, torch.float32, cpu, REFERENCE_KERNELS)
    assert weight.nbytes == weight_format.nbytes(shape, 4)
    with open_checkpoint(folder, Naming()) as stored:
        weight.load(stored, f"{MODULE}.weight", spans)
    return weight.operand.dequantize(torch.float32)


def ours(folder, name, rows=range(SHAPE[0]), columns=range(SHAPE[1])):
    weight_format = read_scheme(STORED[name].config).format_of(MODULE)
    return unpacked(folder, weight_format, drawn(name)[0], (rows, columns))


@pytest.mark.parametrize("name", DIGESTS)
def test_a_format_unpacks_as_its_package_did(tmp_path, name):
    assert digest(ours(tmp_path, name)) == DIGESTS[name]


@pytest.mark.parametrize(
    "name", [name for name, one in STORED.items() if "config_groups" in one.config]
)
def test_a_format_unpacks_as_compressed_tensors_does(tmp_path, name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config = STORED[name].config
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    theirs = compressor.decompress(drawn(name)[0], scheme)["weight"]
    # For NVFP4 it rounds the scales to bfloat16 as well as the result.
    tolerance = 2**-7 if name == "compressed_nvfp4" else 0
    torch.testing.assert_close(
        ours(tmp_path, name).to(theirs.dtype), theirs, rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("std", [0.1, 1000.0])  # The larger needs the rows' factors.
def test_mxfp4_unpacks_as_transformers_does(tmp_path, std):
    tensors, _ = mxfp4((3, *SHAPE), std)
    theirs = convert_moe_packed_tensors(**tensors, dtype=torch.float32).mT
    spans = range(1, 3), range(8, 96), range(32, 160)
    assert torch.equal(unpacked(tmp_path, Mxfp4(), tensors, spans), theirs[1:, 8:, 32:])


@pytest.mark.parametrize("name", sorted(STORED.keys() - {"fp8_block"}))
def test_a_rank_reads_its_own_part(tmp_path, monkeypatch, name):
    monkeypatch.setattr("model_executor.weights.formats.four_bit.LOADED_ROWS", 16)
    part = ours(tmp_path, name, range(27, 70), range(32, 128))
    torch.testing.assert_close(part, drawn(name)[1][27:70, 32:128], rtol=2e-7, atol=0)


def with_activations(config, **numbers):
    group = config["config_groups"]["group_0"] | {"input_activations": numbers}
    return config | {"config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "its method is 'bitsandbytes'"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 8}, "8 - at `..bits`"),
        (GPTQ | {"group_size": 48}, "group_size is 48"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "8 - at `..bits`"),
        (STORED["awq"].config | {"version": "gemv"}, "'gemv'"),
        (int4_config(strategy="group", group_size=32, actorder="group"), "actorder is 'group'"),
        (int4_config(strategy="group", group_size=32, num_bits=8), "8-bit int"),
        (with_activations(STORED["int4"].config, type="int"), "input_activations are integers"),
        (STORED["int4"].config | {"sparsity_config": {"format": "sparse-24"}}, "sparsity_config"),
        (STORED["int4"].config | {"transform_config": {"u": {}}}, "transform_config"),
        (fp8_config(strategy="block", block_structure=[64, 64]), "block_structure"),
        ({"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ({"quant_method": "mxfp4"}, "only for gpt-oss"),
    ],
)
def test_what_is_not_built_is_refused_from_the_config_alone(tiny, tmp_path, quantization, cause):
    config = json.loads((tiny("mixtral").path / "config.json").read_text())
    config["quantization_config"] = quantization
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=cause):
        config_for(tmp_path)


@pytest.mark.parametrize(
    ("name", "end", "change", "cause"),
    [
        ("gptq", "g_idx", lambda order: order.flip(0), "reorders the inputs"),
        ("gptq_rows", "qzeros", lambda zeros: zeros + 1, "differing zero points"),
        ("awq", "scales", lambda scales: scales * torch.nan, "holds a NaN"),
        ("awq", "qzeros", lambda zeros: zeros[:1].clone(), "has shape"),
        ("nvfp4", "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "negative"),
        ("compressed_nvfp4", "weight_global_scale", torch.zeros_like, "is zero"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, end, change, cause):
    file = save_quantized_model("llama", name, tmp_path).path / "model.safetensors"
    stored = {key: one.clone() for key, one in load_file(file).items()}
    key = f"model.layers.1.mlp.up_proj.{end}"
    save_file(stored | {key: change(stored[key])}, file)
    with pytest.raises(StartupError, match=f"{key} .*{cause}"):
        start(file.parent, **SMALL)


def test_only_fp8_is_converted_and_groups_are_never_cut(tiny, tmp_path):
    with pytest.raises(StartupError, match="--quantization awq needs a checkpoint in that format"):
        config_for(tiny("llama").path, quantization="awq")
    with pytest.raises(StartupError, match="would cut a 4-bit group of 32"):
        config_for(save_quantized_model("llama", "awq", tmp_path).path, tp_size=4)
