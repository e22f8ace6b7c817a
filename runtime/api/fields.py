"""Parsing of request bodies, and the fields and limits that the routes share."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from runtime.errors import RequestError
from runtime.front_end import FrontEnd
from runtime.request import FieldNames, GenerationRequest, SeededRead
from runtime.text.tokenizer import Tokenizer
from scheduler.requests import LogprobQuery

MAX_BODY_BYTES = 64 * 2**20
MAX_SEQUENCES = 8192  # Prompts times `n`, in one call.

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
TopLogprobs = Annotated[int, Meta(ge=0, le=128)]
LogprobIds = Annotated[list[int], Meta(max_length=256)]
StopString = Annotated[str, Meta(max_length=1024)]
Prompts = list[str] | list[list[int]]
Body = TypeVar("Body")

# Fields that other servers honour and this one does not, with the values, beside null, that ask for
# nothing.
EMPTY: tuple[Any, ...] = (False, "", [], {})
UNSUPPORTED: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(
        """allowed_token_ids audio audio_data bad_words cache_salt chat_template
        chat_template_kwargs continue_final_message custom_logit_processor ebnf echo extra_key
        frequency_penalty functions guided_choice guided_grammar guided_json guided_regex image_data
        include_stop_str_in_output input_embeds json_schema logit_bias lora_path presence_penalty
        priority regex return_hidden_states return_routed_experts session_params stop_regex
        structural_tag structured_outputs suffix tools use_beam_search video_data""".split(),  # noqa: SIM905
        EMPTY,
    ),
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"}, {}),
    "tool_choice": ("none", "auto"),
}


class SamplingFields(msgspec.Struct, kw_only=True):
    """Named alike on every route. Null means the default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    n: Annotated[int, Meta(ge=1, le=256)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None  # Accepted: no spaces are ever added.

    def request(
        self,
        prompt_ids: list[int],
        *,
        rid: str,
        names: FieldNames,
        max_tokens: int | None,
        default_max_tokens: int | None,
        min_tokens: int | None,
        seed: int | None,
        logprobs: LogprobQuery | None,
        read: SeededRead | None,
        group: int | None = None,
    ) -> GenerationRequest:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return GenerationRequest(
            rid=rid,
            names=names,
            prompt_ids=prompt_ids,
            choices=self.n or 1,
            max_tokens=max_tokens,
            default_max_tokens=default_max_tokens,
            min_tokens=min_tokens or 0,
            temperature=self.temperature,
            top_k=self.top_k or 0,
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p or 0.0,
            seed=seed,
            stop=[stop for stop in stops if stop],
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            keep_stop=bool(self.no_stop_trim),
            skip_special_tokens=self.skip_special_tokens is not False,
            logprobs=logprobs,
            read=read,
            group=group,
        )


def parse_json(raw: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not a valid JSON object: {error}") from error


def parse_fields(fields: Mapping[str, Any], shape: type[Body], prefix: str = "") -> Body:
    for name in fields.keys() & UNSUPPORTED.keys():
        if fields[name] is not None and fields[name] not in UNSUPPORTED[name]:
            raise RequestError("this field is not supported", prefix + name)
    try:
        return msgspec.convert({k: v for k, v in fields.items() if k not in UNSUPPORTED}, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        parts = [path.removesuffix("`"), *re.findall(r" field `(.*)`", problem)]
        raise RequestError(problem, prefix + ".".join(filter(None, parts))) from error


def as_prompts(value: str | Sequence[Any], field: str) -> tuple[Prompts, bool]:
    """A prompt or a batch of them as a batch, and whether it was one."""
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
    if count > MAX_SEQUENCES:
        raise RequestError(f"{count} sequences exceed the {MAX_SEQUENCES} allowed a call", field)


def require_tokenizer(front_end: FrontEnd, field: str) -> Tokenizer:
    front_end.require_ready()
    if front_end.tokenizer is None:
        raise RequestError("needs a tokenizer, and --skip-tokenizer-init is set", field)
    return front_end.tokenizer


async def tokenize(front_end: FrontEnd, prompts: Prompts, field: str) -> list[list[int]]:
    if texts := [prompt for prompt in prompts if isinstance(prompt, str)]:
        return await require_tokenizer(front_end, field).encode(texts, field)
    return [prompt for prompt in prompts if isinstance(prompt, list)]
