"""Parsing of request bodies, and the fields and limits that the routes share."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from runtime.errors import RequestError, no_tokenizer
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.limits import check_total
from runtime.frontend.request import GenerationRequest
from runtime.text.tokenizer import Tokenizer
from scheduler.requests import MAX_BIASES, LogitAdjustments

MAX_SEQUENCES = 8192  # The limit on prompts times `n` in one call.

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
TopLogprobs = Annotated[int, Meta(ge=0, le=128)]
LogprobIds = Annotated[list[int], Meta(max_length=256)]
StopString = Annotated[str, Meta(max_length=1024)]
Rid = Annotated[str, Meta(max_length=256)]
Priority = Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)]
CacheSalt = Annotated[str, Meta(max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Biases = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_BIASES)]
Prompts = list[str] | list[list[int]]
Body = TypeVar("Body", bound=msgspec.Struct)

# Fields that other servers support and this one refuses. Each maps to its no-op values, which are
# accepted, as is null.
EMPTY: tuple[Any, ...] = (False, "", [], {})
UNSUPPORTED: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(
        """allowed_token_ids audio audio_data bad_words bootstrap_host bootstrap_port bootstrap_room
        chat_template custom_logit_processor custom_params ebnf extra_key functions
        guided_choice guided_grammar guided_json guided_regex image_data include_stop_str_in_output
        input_embeds lora_id lora_path merge_profiles profile_by_stage profile_prefix
        record_shapes require_reasoning return_entropy return_hidden_states return_indexer_topk
        return_meta_info return_prompt_token_ids return_sampling_mask
        return_token_ids session_params stop_regex structural_tag structured_outputs suffix
        truncate_prompt_tokens use_beam_search video_data with_stack""".split(),  # noqa: SIM905
        EMPTY,
    ),
    "best_of": (1,),
    "bidir_prefix_len": (-1,),
    "decision_layout": EMPTY,
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "multi_item_delimiter_indices": EMPTY,
    "positional_embed_overrides": EMPTY,
    "prompt_logprobs": (),
    "return_flat_raw_output_top_logprobs": EMPTY,
    "return_flat_raw_top_logprobs": EMPTY,
    "stream_interval": (1,),
    "stream_reasoning": (True,),
    "token_ids_logprob_rows": EMPTY,
    "watermark": (*EMPTY, {"enabled": False}),
}
BUDGET_FIELDS = ("thinking_budget", "max_thinking_tokens", "thinking_token_budget")
# Clients send these fields as any of the empty values, whatever their type, to ask for nothing.
LOOSELY_EMPTY = ("cache_salt", "priority", "return_routed_experts")
# Fields that only some routes support. The other routes accept only null and the no-op values.
ELSEWHERE: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("chat_template_kwargs", "continue_final_message", "echo", "tools"), EMPTY),
    **dict.fromkeys(LOOSELY_EMPTY, EMPTY),
    **dict.fromkeys(BUDGET_FIELDS, (-1,)),
    "input_ids": (),
    "response_format": ({"type": "text"}, {}),
    "tool_choice": ("none", "auto"),
}


class SamplingFields(msgspec.Struct, kw_only=True):
    """The sampling fields that have the same name on every route. Null means the default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    n: Annotated[int, Meta(ge=1, le=256)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None  # Ignored: no spaces are ever added.

    def request(self, prompt_ids: list[int], **settings: Any) -> GenerationRequest:
        """Build one prompt's request. `settings` holds the fields whose names differ by route."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        penalties = self.presence_penalty or 0.0, self.frequency_penalty or 0.0
        adjustments = LogitAdjustments(
            self.repetition_penalty or 1.0, *penalties, self.logit_bias or {}
        )
        return GenerationRequest(
            prompt_ids=prompt_ids,
            choices=self.n or 1,
            temperature=self.temperature,
            top_k=self.top_k or 0,
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p or 0.0,
            adjustments=None if adjustments == LogitAdjustments() else adjustments,
            stop=[stop for stop in stops if stop],
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            keep_stop=bool(self.no_stop_trim),
            skip_special_tokens=self.skip_special_tokens is not False,
            **settings,
        )


class RoutedFields(SamplingFields, kw_only=True):
    """Adds the fields that say where a call runs. `/generate` has them outside its sampling."""

    rid: Rid | None = None
    routed_dp_rank: Natural | None = None
    data_parallel_rank: Natural | None = None  # The older name, which SGLang's router sends.
    priority: Priority = 0
    cache_salt: CacheSalt | None = None


def pinned_group(*ranks: int | None) -> int | None:
    return next((rank for rank in ranks if rank is not None), None)


def scheduled_priority(front_end: FrontEnd, priority: int) -> int:
    """A client's priority as the scheduler counts it."""
    if not priority:
        return 0
    if not front_end.flags.enable_priority_scheduling:
        raise RequestError("needs a server with --enable-priority-scheduling", "priority")
    return -priority if front_end.flags.schedule_low_priority_values_first else priority


def parse_fields(fields: Mapping[str, Any], shape: type[Body], prefix: str = "") -> Body:
    foreign = _foreign_fields(shape.__struct_fields__)
    for name in fields.keys() & foreign.keys():
        if _asks_for_something(fields[name], foreign[name]):
            where = " here" if name in ELSEWHERE else ""
            raise RequestError(f"this field is not supported{where}", prefix + name)
    own = {k: value for k, value in fields.items() if value is not None and k not in foreign}
    for name in own.keys() & LOOSELY_EMPTY:
        if not _asks_for_something(own[name], EMPTY):
            del own[name]
    try:
        return msgspec.convert(own, shape, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        parts = [path.removesuffix("`"), *re.findall(r" field `(.*)`", problem)]
        raise RequestError(problem, prefix + ".".join(filter(None, parts))) from error


def _asks_for_something(given: Any, no_ops: Sequence[Any]) -> bool:
    values = given if isinstance(given, list) else [given]  # A batch may send a list of nulls.
    return given not in no_ops and any(value is not None for value in values)


@cache
def _foreign_fields(own: tuple[str, ...]) -> Mapping[str, Sequence[Any]]:
    others = ELSEWHERE.keys() - set(own)
    return {**UNSUPPORTED, **{name: ELSEWHERE[name] for name in others}}


def as_prompts(value: str | Sequence[Any], field: str) -> tuple[Prompts, bool]:
    """Return the prompts as a list, and whether the client sent a batch."""
    if isinstance(value, str):
        return [value], False
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise RequestError("a list must hold only ids, only strings or only lists of ids", field)
    items: list[Any] = list(value)
    if kinds <= {int}:
        return [items], False
    return items, True


def check_sequence_count(count: int, field: str) -> None:
    check_total(count, MAX_SEQUENCES, "sequences", field)


def require_tokenizer(front_end: FrontEnd, field: str) -> Tokenizer:
    front_end.require_ready()
    if front_end.tokenizer is None:
        raise no_tokenizer(field)
    return front_end.tokenizer


async def tokenize(front_end: FrontEnd, prompts: Prompts, field: str) -> list[list[int]]:
    if texts := [prompt for prompt in prompts if isinstance(prompt, str)]:
        tokenizer = require_tokenizer(front_end, field)
        return await tokenizer.encode(texts, field, is_capped=front_end.caps_calls)
    return [prompt for prompt in prompts if isinstance(prompt, list)]
