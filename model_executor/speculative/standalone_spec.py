"""The standalone draft: a smaller model of its own, with the target's tokenizer."""

import json
from pathlib import Path
from typing import ClassVar, Self

from msgspec.structs import replace

from distributed.errors import StartupError
from model_executor.models.registry import read_model_spec, reading
from model_executor.planning.runners import ModelConfig, RunnerSpec
from model_executor.specs.model import ModelSpec
from model_executor.speculative.spec import PATH_FLAG, DraftFlags, DraftSpec
from scheduler.config import SchedulerConfig

# A round starts by feeding the draft the token that it may not have read, and the last token.
EXTEND_ROWS = 2
# Sizes of one family pad one vocabulary differently, but by no more than this many ids.
MAX_VOCAB_DIFFERENCE = 1024


class StandaloneDraft(DraftSpec, frozen=True):
    # The draft never reads its own last proposal, which the target may accept.
    unread_tail: ClassVar[int] = 1

    @classmethod
    def check_flags(cls, flags: DraftFlags) -> None:
        super().check_flags(flags)
        flags.check_draft_tokens(flags.chain_steps())

    @classmethod
    def read(cls, flags: DraftFlags, folder: Path, target: ModelSpec, context_length: int) -> Self:
        draft = read_model_spec(folder)
        with reading(folder / "config.json") as path:
            # EAGLE3's authors name their drafts LlamaForCausalLM, so only this key tells.
            if "draft_vocab_size" in json.loads(path.read_bytes()):
                raise ValueError("an EAGLE3 draft needs --speculative-algorithm EAGLE3")
        if draft.has_slot_state:
            raise StartupError(
                f"{PATH_FLAG} has convolutions or other per-request state, which a draft cannot"
            )
        if abs(draft.vocab_size - target.vocab_size) > MAX_VOCAB_DIFFERENCE:
            raise StartupError(
                f"{PATH_FLAG} has a vocabulary of {draft.vocab_size} tokens, but the target's has "
                f"{target.vocab_size}, so they cannot share a tokenizer"
            )
        if draft.max_context < context_length:
            raise StartupError(
                f"{PATH_FLAG} has a context of {draft.max_context} tokens, short of "
                f"{context_length}; use --context-length {draft.max_context}"
            )
        # The draft shares the target's token ids and its logits buffer, so it takes that size.
        padding = draft.stored_vocab_size - target.vocab_size
        draft = replace(draft, vocab_size=target.vocab_size, vocab_padding=padding)
        return cls(ModelConfig(draft, is_draft=True), flags.chain_steps(), aux_layers=())

    def runners(self, limits: SchedulerConfig) -> list[RunnerSpec]:
        runners = self.later_steps(limits), self.first_step(limits), self.prefill(limits)
        return [runner for runner in runners if runner.forwards]

    def first_step(self, limits: SchedulerConfig) -> RunnerSpec:
        return RunnerSpec("draft_extend", self.model, EXTEND_ROWS, limits.max_running_requests)

    def later_steps(self, limits: SchedulerConfig) -> RunnerSpec:
        """One graph makes all proposals after the first. With one draft step there are none."""
        forwards = limits.draft_steps - 1
        return RunnerSpec("draft", self.model, 1, limits.max_running_requests, forwards=forwards)

    def prefill(self, limits: SchedulerConfig) -> RunnerSpec:
        """The draft's prefill runner. It also runs, and samples, first steps that fit no graph."""
        sampled = limits.max_running_requests * EXTEND_ROWS
        return RunnerSpec.for_prefill("draft_prefill", self.model, limits, sampled)
