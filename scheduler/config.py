"""One attention group's scheduling limits."""

import msgspec


class SchedulerConfig(msgspec.Struct, frozen=True):
    max_running_requests: int
    chunk_size: int
    page_size: int
    context_length: int
    radix_cache: bool = True

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def prefill_budget(self, decodes: int) -> int:
        """Decodes count against the chunk, but leave half of it, so prefill cannot starve."""
        return max(self.chunk_size - decodes, (self.chunk_size + 1) // 2)

    @property
    def max_step_tokens(self) -> int:
        others = self.max_running_requests - 1
        most = others + self.prefill_budget(others)
        return min(most, self.max_running_requests * self.context_length)
