"""`/v1/completions`."""

from collections.abc import Mapping
from typing import Any

from runtime.api.fields import TopLogprobs, as_prompts, check_sequence_count, parse_fields, tokenize
from runtime.api.openai_base import Cursor, OpenAIBody, OpenAICall, ScoredToken
from runtime.api.reads import refuse_misplaced_read
from runtime.front_end import FrontEnd


class _Body(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None


class CompletionCall(OpenAICall):
    id_prefix = "cmpl"
    prompt_field = "prompt"
    response_object = chunk_object = "text_completion"
    default_max_tokens = 16

    def text_fields(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def logprobs_field(self, tokens: list[ScoredToken], cursor: Cursor) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(cursor.text_offset)
            # Each character has one byte that does not continue another.
            cursor.text_offset += sum(byte & 0xC0 != 0x80 for byte in self.token_bytes(token.id))
        return {
            "tokens": [self.token_text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._by_text(t.alternatives | {t.id: t.logprob}) for t in tokens],
            "text_offset": offsets,
        }

    def _by_text(self, logprobs: dict[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, logprob in logprobs.items():
            text = self.token_text(token_id)
            named[f"token_id:{token_id}" if text in named else text] = logprob
        return named


async def prepare_completion(front_end: FrontEnd, fields: Mapping[str, Any]) -> CompletionCall:
    body = parse_fields(fields, _Body)
    refuse_misplaced_read(fields, "vllm_xargs")
    prompts, _ = as_prompts(body.prompt, "prompt")
    check_sequence_count(len(prompts) * (body.n or 1), "prompt")
    return CompletionCall(
        front_end, body, await tokenize(front_end, prompts, "prompt"), body.logprobs
    )
