"""The indexer's scores: for each token and cached key, a weighted sum over heads of relu(q . k).

Keys are the rows of the product, and the heads of a few tokens are its columns. A thread holds
columns of only two rows, so the sum over heads hardly leaves its registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from distributed.topology import ceil_div
from model_executor.kernels.gpu import current_gpu
from model_executor.kernels.interface import IndexQuery, LayerCache, QueryTiles, Score
from model_executor.kernels.triton.blocks import block_for
from model_executor.kernels.triton.launching import await_inputs, launch_options
from model_executor.kernels.triton.softmax import load_heads
from model_executor.kernels.triton.split_plan import ITEM_FIELDS, KEY_UNIT, plan_splits

# With this many columns of 16 bits, L2 delivers keys as fast as the tensor cores use them. Two
# such programs fit an H100's multiprocessor, so one's sums overlap the other's product.
WIDEST_PRODUCT = 256
# Programs for each multiprocessor, in whole waves, which keep the memory busy to the end. It holds
# three that score one token, or two that score several.
SINGLE_TOKEN_PROGRAMS, WIDER_PROGRAMS = 3, 2 * 2


@triton.jit(do_not_specialize=["tile_count", "table_stride", "out_stride"])
def _score_blocks(
    query_ptr, weights_ptr, keys_ptr, out_ptr, items_ptr, first_items_ptr, pages_ptr,
    tile_count, table_stride, out_stride,
    WEIGHTS_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """Score one work item's keys for BLOCK_TOKENS of its tokens. `split_plan` defines the items."""
    await_inputs()
    first_offset, item = tl.program_id(0) * BLOCK_TOKENS, tl.program_id(1)
    fields = items_ptr + item * ITEM_FIELDS
    first_token, token_count = tl.load(fields), tl.load(fields + 1)
    pages = pages_ptr + tl.load(fields + 2) * table_stride
    seen = tl.load(fields + 3) + tl.minimum(first_offset + BLOCK_TOKENS, token_count)
    first_key, end_key = tl.load(fields + 4), tl.minimum(tl.load(fields + 5), seen)
    is_idle = (item >= tl.load(first_items_ptr + tile_count)) | (first_offset >= token_count)
    if is_idle | (seen <= TOP_K):
        return

    columns = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    offsets, heads = first_offset + columns // BLOCK_HEADS, columns % BLOCK_HEADS
    present = (offsets < token_count) & (heads < HEADS)
    tokens = (first_token + offsets).to(tl.int64)
    query = load_heads(query_ptr + tokens * QUERY_STRIDE + heads * DIM, present, DIM, BLOCK_DIM)
    weights = tl.load(weights_ptr + tokens * WEIGHTS_STRIDE + heads, present, 0.0).to(tl.float32)
    own = (first_offset + tl.arange(0, BLOCK_TOKENS))[None, :]
    rows = out_ptr + (first_token + own).to(tl.int64) * out_stride
    for start in range(first_key, end_key, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        cached = positions < end_key
        page = tl.load(pages + positions // PAGE, cached, 0).to(tl.int64)
        keys = load_heads(keys_ptr + (page * PAGE + positions % PAGE) * DIM, cached, DIM, BLOCK_DIM)
        products = tl.dot(keys.to(query.dtype), tl.trans(query), input_precision="ieee")
        terms = tl.maximum(products, 0.0) * weights[None, :]
        scores = tl.sum(terms.reshape(BLOCK_KEYS, BLOCK_TOKENS, BLOCK_HEADS), 2)
        tl.store(rows + positions[:, None], scores, cached[:, None] & (own < token_count))


def plan_index_scores(tiles: QueryTiles, top_k: int, uniform: bool = False) -> Score:
    """If `uniform`, each token is scored alone, so its result does not depend on its tile."""
    gpu, tile_count = current_gpu(), len(tiles.starts) - 1
    programs = gpu.wave * (SINGLE_TOKEN_PROGRAMS if tiles.width == 1 else WIDER_PROGRAMS)
    plan = plan_splits(tiles, None, programs)

    def score(query: IndexQuery, cache: LayerCache, out: Tensor) -> None:
        _, heads, dim = query.heads.shape
        block_heads = block_for(heads, at_least=16)
        is_large = gpu.has_full_shared_memory and query.heads.element_size() == 2
        widest = WIDEST_PRODUCT if is_large else WIDEST_PRODUCT // 4
        block_tokens = 1 if uniform else min(block_for(tiles.width), max(widest // block_heads, 1))
        # A page's number is loaded before its keys, so five stages keep two blocks in flight. Two
        # of the widest programs have room for only one each.
        stages = 5 if block_tokens * block_heads < widest else 3
        _score_blocks[(ceil_div(tiles.width, block_tokens), len(plan.items))](
            query_ptr=query.heads, weights_ptr=query.weights, keys_ptr=cache.keys, out_ptr=out,
            items_ptr=plan.items, first_items_ptr=plan.first_items, pages_ptr=tiles.page_table,
            tile_count=tile_count, table_stride=tiles.page_table.stride(0),
            out_stride=out.stride(0), WEIGHTS_STRIDE=query.weights.stride(0),
            QUERY_STRIDE=query.heads.stride(0), HEADS=heads, DIM=dim, PAGE=cache.keys.shape[2],
            TOP_K=top_k, BLOCK_TOKENS=block_tokens, BLOCK_HEADS=block_heads,
            BLOCK_DIM=block_for(dim, at_least=16), BLOCK_KEYS=KEY_UNIT.value,
            num_warps=4, num_stages=stages if is_large else 2, **launch_options(overlap=True),
        )  # fmt: skip

    return score
