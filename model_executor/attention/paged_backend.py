"""Plans grouped-query attention: FlashInfer for prefill where it can, else the paged kernel."""

from distributed.errors import StartupError
from model_executor.attention.backend import Backend, BackendContext, StepLayout
from model_executor.kernels.interface import Attend, HeadLayout
from model_executor.specs.attention import AttentionSpec

FLASHINFER_HEAD_DIMS = (64, 128, 256)


class PagedBackend(Backend):
    def __init__(self, spec: AttentionSpec, context: BackendContext) -> None:
        config = context.config
        self._kernels = context.kernels
        slides = spec.window is not None and spec.window < config.limits.context_length
        self._heads = HeadLayout(
            query_heads=len(spec.heads(context.placement.attention)[0]),
            cache=spec.cache(context.placement),
            dtype=context.dtype,
            scale=spec.scale,
            window=spec.window if slides else None,
            fp8_cache=config.fp8_cache,
        )
        tables = {one.table for one in context.states if one.state == self._heads.cache}
        self._page_tables = {table: context.table.page_tables[table] for table in sorted(tables)}
        self._flashinfer = {}
        self.uses_flashinfer = _wants_flashinfer(spec, context)
        if self.uses_flashinfer:
            from model_executor.attention.flashinfer_prefill import FlashInferPrefill

            self._flashinfer = {
                table: FlashInferPrefill(self._heads, pages, config.limits.page_size)
                for table, pages in self._page_tables.items()
            }

    def build(self) -> None:
        if self._flashinfer:  # Every table uses the same kernel.
            next(iter(self._flashinfer.values())).build()

    def plan(self, step: StepLayout) -> dict[int, list[Attend]]:
        """The work of a layer, by its cache's page table."""
        all_tiles = list(step.tiles)
        if step.chunks and not self._flashinfer:
            all_tiles.append(step.chunk_tiles())
        work = {
            table: [
                self._kernels.plan_paged_attention(tiles._replace(page_table=pages), self._heads)
                for tiles in all_tiles
            ]
            for table, pages in self._page_tables.items()
        }
        if step.chunks:
            for table, prefill in self._flashinfer.items():
                work[table].append(prefill.plan(step.chunks, step.tiled_tokens))
        return work


def _wants_flashinfer(spec: AttentionSpec, context: BackendContext) -> bool:
    config = context.config
    suits = (
        config.device == "cuda"
        and context.dtype.itemsize == 2
        and spec.head_dim in FLASHINFER_HEAD_DIMS
        and not (config.fp8_cache or spec.biases_scores or config.deterministic)
    )
    if config.attention_backend == "flashinfer" and not suits:
        raise StartupError(
            "--attention-backend flashinfer needs CUDA, half precision, no FP8 cache, no "
            f"position bias, a head size in {FLASHINFER_HEAD_DIMS}, and no deterministic mode"
        )
    return suits and config.attention_backend != "triton"
