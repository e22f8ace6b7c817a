import pytest
import torch

from model_executor.batch import ForwardBatch
from model_executor.kernels.fp8_matrix import to_e4m3
from model_executor.kernels.interface import LayerCache, Tokens


@pytest.mark.parametrize("width", [24, 576, 4096])
def test_norms_match_the_reference(bench, width):
    strided, weight = bench.random(5, width + 16)[:, :width], bench.random(width)
    expected = bench.reference.rms_norm(strided, weight, 1e-5)
    bench.assert_close(bench.triton.rms_norm(strided, weight, 1e-5), expected)

    residual = bench.random(5, width)
    expected_residual = residual.clone()
    expected = bench.reference.add_rms_norm(strided, expected_residual, weight, 1e-5, 0.22)
    bench.assert_close(bench.triton.add_rms_norm(strided, residual, weight, 1e-5, 0.22), expected)
    bench.assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [37, 1536])
def test_activation_matches_the_reference(bench, width):
    gate_up = bench.random(3, 2 * width, scale=3)
    bench.assert_close(bench.triton.silu_and_mul(gate_up), bench.reference.silu_and_mul(gate_up))


@pytest.mark.parametrize(("outputs", "inputs"), [(1001, 64), (7, 2100)])
def test_projection_keeps_float32(bench, outputs, inputs):
    hidden = bench.random(3, inputs + 16)[:, 16:]
    weight = bench.random(outputs, inputs, scale=8 * inputs**-0.5)
    out = torch.empty(3, outputs, device=bench.device)
    bench.triton.linear(hidden, weight, out)
    torch.testing.assert_close(out, hidden.float() @ weight.float().T, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("bench", [torch.bfloat16, torch.float16], indirect=True)
@pytest.mark.parametrize(("outputs", "inputs"), [(14336, 4096), (3648, 2048), (128, 2048)])
def test_skinny_gemms_match_the_reference(bench, outputs, inputs):
    from model_executor.kernels.triton.linear import choose_tiling

    gate_up = bench.random(2 * outputs, inputs, scale=inputs**-0.5)
    for rows in (1, 5, 16, *((17, 64, 100) if outputs > 8192 else ())):
        x = bench.random(rows, inputs + 16)[:, 16:]
        assert (choose_tiling(x, outputs, gated=True) is not None) == (
            torch.cuda.get_device_capability()[0] in (9, 10)
        )
        exact = x.float() @ gate_up.float().T
        bench.assert_close(
            bench.triton.gated_linear(x, gate_up), bench.reference.silu_and_mul(exact)
        )
        out = bench.unwritten(rows + 1, outputs).float()
        bench.triton.linear(x, gate_up[:outputs], out[:rows])
        torch.testing.assert_close(out[:rows], exact[:, :outputs], atol=1e-3, rtol=0)
        assert out[rows].isnan().all()


@pytest.mark.parametrize(("outputs", "inputs"), [(128, 1024), (64, 256)])
def test_the_norm_sums_split_k_partials(bench, outputs, inputs):
    from model_executor.kernels.triton.linear import Tiling, _launch

    x, weight = bench.random(5, inputs), bench.random(outputs, inputs, scale=inputs**-0.5)
    tiling, gain = Tiling(64, 32, splits=inputs // 128), bench.random(outputs)
    partials = _launch(x, weight, bench.unwritten(5, tiling.splits, outputs).float(), tiling, False)
    residuals = bench.random(5, outputs).repeat(2, 1, 1)
    actual = bench.triton.add_rms_norm(partials, residuals[0], gain, 1e-6, 0.5)
    bench.assert_close(
        actual, bench.reference.add_rms_norm(x @ weight.T, residuals[1], gain, 1e-6, 0.5)
    )
    bench.assert_close(*residuals)


def scattered_tokens(bench, dim):
    tokens = Tokens(None, bench.ints([0, 7, 3, 19, 8]), bench.ints([4, 15, 9, 0, 6]))
    angles = torch.rand(20, dim // 2, device=bench.device) * 6
    return tokens, torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "dim", "rotated", "normed"),
    [
        (9, 3, 64, 64, False),
        (16, 8, 128, 128, True),
        (2, 1, 24, 24, True),
        (2, 1, 8, 0, True),
        (12, 1, 128, 64, False),
        (6, 2, 256, 64, True),
        (2, 1, 24, 18, True),
    ],
)
def test_rope_and_store_matches_the_reference(bench, query_heads, kv_heads, dim, rotated, normed):
    tokens, cos_sin = scattered_tokens(bench, rotated)
    qkv = bench.random(5, query_heads + 2 * kv_heads, dim)
    norm = bench.random(2, dim) if normed else None
    cos_sin = cos_sin if rotated else None
    results = []
    for kernels in (bench.triton, bench.reference):
        own = torch.cat([qkv[:, :2], qkv], 1)[:, 2:]  # A gated attention's rows are longer.
        cache = LayerCache(*bench.unwritten(2, 4, kv_heads, 4, dim))
        kernels.rope_and_store(own, tokens, cos_sin, cache, norm, 1e-6)
        results.append((own[:, :query_heads], *cache[:2]))
    for actual, expected in zip(*results, strict=True):
        bench.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("heads", "latent_dim", "dim", "interleaved"), [(20, 512, 64, True), (3, 24, 12, False)]
)
def test_latent_rope_and_store_matches_the_reference(bench, heads, latent_dim, dim, interleaved):
    tokens, cos_sin = scattered_tokens(bench, dim)
    query, latent = bench.random(5, heads, 16 + dim), bench.random(5, 16 + latent_dim + dim)[:, 16:]
    norm = bench.random(latent_dim)
    results = []
    for kernels in (bench.triton, bench.reference):
        own, cache = query.clone(), LayerCache(bench.unwritten(4, 1, 4, latent_dim + dim), None)
        kernels.rope_and_store_latent(
            own[..., 16:], latent, tokens, cos_sin, cache, norm, 1e-6, interleaved
        )
        results.append((own, cache.keys))
    for actual, expected in zip(*results, strict=True):
        bench.assert_close(actual, expected)


@pytest.mark.parametrize("latent", [False, True])
def test_an_fp8_cache_is_stored_scaled_and_saturates(bench, latent):
    tokens, cos_sin = scattered_tokens(bench, 64)
    x, norm = bench.random(5, 6, 64), bench.random(128)
    scales, results = torch.tensor([0.004, 0.5], device=bench.device), []
    for kernels in (bench.triton, bench.reference):
        pools = to_e4m3(bench.unwritten(2, 4, *((1, 4, 192) if latent else (2, 4, 64))))
        own, cache = x.clone(), LayerCache(*pools, scales)
        if latent:
            entries = own[:, 3:].flatten(1)
            kernels.rope_and_store_latent(
                own[:, :3], entries, tokens, cos_sin, cache, norm, 1e-6, True
            )
        else:
            kernels.rope_and_store(own, tokens, cos_sin, cache, None, 1e-6)
        results.append(pools.float())
    actual, expected = results
    assert expected.nan_to_num().max() == 448
    # A value that lies near halfway may round the other way.
    torch.testing.assert_close(actual, expected, rtol=0.125, atol=2**-9, equal_nan=True)
    assert (actual.nan_to_num() != expected.nan_to_num()).sum() < 8


@pytest.mark.parametrize(
    ("channels", "activates", "chunk"), [(24, False, 13), (1100, False, 6), (24, True, 13)]
)
def test_convolution_matches_the_reference(bench, channels, activates, chunk):
    # A decode, a new request, a chunk shorter than the taps, a longer one, and padding. With a
    # chunk of 13 they span two tiles.
    rows = [3, 1, 1, 2, 2, *[4] * chunk, 0, 0]
    positions = [9, 0, 1, 7, 8, *range(2, 2 + chunk), 0, 0]
    tokens = Tokens(None, bench.ints(positions), bench.ints([16 * row for row in rows]))
    snapshots = bench.ints([0, 0, 0, 5, *[0] * (chunk - 1), 6, 0, 0, 0])
    batch = ForwardBatch([tokens], bench.ints(rows), snapshots, None, None, None, None)
    x, weight = bench.random(len(rows), channels + 16)[:, 16:], bench.random(channels, 4)
    pool = bench.random(7, 3, channels + 16)
    pool[1] = torch.nan  # What the slot's last owner left must not matter.
    results = []
    for kernels in (bench.triton, bench.reference):
        own = pool.clone()
        results.append((kernels.convolve(x, weight, own[..., 16:], batch, 16, activates), own))
    assert results[1][0].isfinite().all() and torch.equal(results[1][1][0], pool[0])
    for actual, expected in zip(*results, strict=True):
        bench.assert_close(actual, expected)


@pytest.mark.parametrize(("split", "width"), [(48, 72), (1536, 1792)])
def test_a_norm_in_two_steps_is_an_rms_norm_of_each_part(bench, split, width):
    whole, weight = bench.random(3, width + 8), bench.random(width)
    parts = zip(
        whole[:, :width].tensor_split([split], 1), weight.tensor_split([split]), strict=True
    )
    expected = torch.cat(
        [*(bench.reference.rms_norm(*part, 0.1) for part in parts), whole[:, width:]], 1
    )
    for kernels in (bench.triton, bench.reference):
        x = whole.clone()
        means = kernels.mean_squares(x[:, :width], split, (split, width - split))
        kernels.norm_by_means(x[:, :width], split, means, weight, 0.1)
        bench.assert_close(x, expected)
