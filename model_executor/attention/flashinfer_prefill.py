"""Prefill attention through FlashInfer, which plans on the host."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import flashinfer
import numpy as np
import torch
from flashinfer.jit.env import FLASHINFER_JIT_DIR
from flashinfer.utils import is_sm90a_supported
from torch import Tensor

from distributed.topology import ceil_div
from graph_runner.buffers import staged
from model_executor.kernels.interface import Attend, HeadLayout, LayerCache, Query
from model_executor.kernels.triton.sinks import add_sinks
from model_executor.startup.phases import phase
from model_executor.upload import upload
from scheduler.step_plan import PADDING_INDEX, PrefillChunk


class FlashInferPrefill:
    def __init__(self, heads: HeadLayout, page_table: Tensor, page_size: int) -> None:
        self._heads = heads
        self._page_table = page_table
        self._page_size = page_size
        # FlashInfer uses its workspace only to split keys, which `plan` turns off.
        workspace = torch.empty(1024, dtype=torch.uint8, device=page_table.device)
        # Left to choose, newer FlashInfer picks a kernel by the query's length. `build` would then
        # miss one, which would be compiled under the watchdog.
        backend = "fa3" if is_sm90a_supported(page_table.device) else "fa2"
        # A wrapper uploads each plan from one pinned buffer. Two take turns, so that planning a
        # step ahead finds the older upload done.
        self._wrappers = deque(
            (
                flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend),
                torch.cuda.Event(),
            )
            for _ in range(2)
        )

    def build(self) -> None:
        started = time.time()

        def objects_built() -> str:
            objects = FLASHINFER_JIT_DIR.glob("*/*.o")
            count = sum(path.stat().st_mtime > started for path in objects)
            return f"{count} files compiled; it takes minutes, once a machine"

        with phase("Building or loading FlashInfer's kernel", objects_built):
            self.plan([PrefillChunk(PADDING_INDEX, 0, [0], samples=False)], 0)

    def plan(self, chunks: Sequence[PrefillChunk], first_token: int) -> Attend:
        heads, page_size, device = self._heads, self._page_size, self._page_table.device
        # FlashInfer loads whole blocks of keys before it masks them, so it is not shown the pages
        # behind a window. Its masks go by distance from the last key, which that does not change.
        spans = [
            range(heads.first_key(chunk.start) // page_size, ceil_div(chunk.end, page_size))
            for chunk in chunks
        ]
        page_counts = [len(span) for span in spans]
        lengths = [
            one.end - span.start * page_size for one, span in zip(chunks, spans, strict=True)
        ]
        request_indices, columns = upload(
            device,
            np.repeat([chunk.request_index for chunk in chunks], page_counts),
            np.concatenate([np.arange(span.start, span.stop) for span in spans]),
        )
        query_starts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        tokens = slice(first_token, first_token + query_starts[-1])

        def on_host(values: Sequence[int]) -> Tensor:
            return staged(np.array(values, np.int32), device)

        self._wrappers.rotate()
        wrapper, uploaded = self._wrappers[0]
        uploaded.synchronize()
        wrapper.plan(
            on_host(query_starts),
            on_host([0, *accumulate(page_counts)]),
            self._page_table[request_indices, columns],
            on_host([(chunk.end - 1) % page_size + 1 for chunk in chunks]),
            heads.query_heads,
            heads.cache.heads,
            heads.cache.key_dim,
            page_size,
            causal=True,
            sm_scale=heads.scale,
            window_left=-1 if heads.window is None else heads.window - 1,
            q_data_type=heads.dtype,
            seq_lens=on_host(lengths),
            max_token_per_sequence=max(len(chunk.token_ids) for chunk in chunks),
            disable_split_kv=True,
        )
        uploaded.record()

        def attend(query: Query, cache: LayerCache, out: Tensor) -> None:
            run = partial(wrapper.run, query.main[tokens], cache[:2], enable_pdl=False)
            if query.sinks is None:
                run(out=out[tokens])
            else:  # These kernels of FlashInfer's accept `sinks`, but do not read them.
                attended, log_sums = run(out=out[tokens], return_lse=True)
                add_sinks(attended, log_sums, query.sinks)

        return attend
