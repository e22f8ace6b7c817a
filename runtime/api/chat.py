"""The `/v1/chat/completions` route, which the Responses and Messages routes translate onto."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from runtime.api.fields import BUDGET_FIELDS, TopLogprobs, parse_fields, require_tokenizer
from runtime.api.openai_base import Cursor, OpenAIBody, OpenAICall, ScoredToken
from runtime.api.reads import refuse_misplaced_read
from runtime.api.reply_plan import ReplyPlan, plan_reply
from runtime.chat.deltas import as_delta, as_message
from runtime.chat.messages import (
    Message,
    Tool,
    ToolChoice,
    Tools,
    offered_tools,
    template_messages,
    template_tools,
    text_of,
)
from runtime.errors import RequestError
from runtime.frontend.front_end import FrontEnd
from runtime.frontend.generation import Generation, Job
from runtime.text.template import ChatTemplate
from runtime.text.tokenizer import Tokenizer

NO_BUDGET = "a budget for thinking is not supported"


class _Thinking(msgspec.Struct):
    """`reasoning` as OpenRouter spells it, or `thinking` as Anthropic and GLM do."""

    effort: str | None = None
    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    max_tokens: int | None = None
    budget_tokens: int | None = None

    @classmethod
    def of(cls, given: "_Thinking | bool | None", field: str) -> "_Thinking":
        if not isinstance(given, _Thinking):
            return cls(enabled=given)
        enabled = given.enabled if given.type is None else given.type != "disabled"
        for name in ("max_tokens", "budget_tokens"):
            if getattr(given, name) and enabled is not False:
                raise RequestError(NO_BUDGET, f"{field}.{name}")
        return cls(given.effort, enabled)


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None
    reasoning_effort: str | None = None
    reasoning: _Thinking | bool | None = None
    thinking: _Thinking | bool | None = None
    enable_thinking: bool | None = None
    # The names that Qwen's API, SGLang and vLLM give to a limit on thinking.
    thinking_budget: int | None = None
    max_thinking_tokens: int | None = None
    thinking_token_budget: int | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def continues(self) -> bool:
        """Whether the reply extends the last message, which must be the assistant's own."""
        return bool(self.continue_final_message) and self.messages[-1].role == "assistant"

    def render(self, template: ChatTemplate, tools: Sequence[Tool]) -> str:
        shown = template_tools(tools)
        source = template.source(shown, "messages")
        return template.render(
            template_messages(self.messages, source),
            "messages",
            self._variables(source) | (self.chat_template_kwargs or {}),
            tools=shown,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continues,
            continue_final_message=self.continues,
        )

    def _variables(self, source: str) -> dict[str, Any]:
        reasoning = _Thinking.of(self.reasoning, "reasoning")
        thinking = _Thinking.of(self.thinking, "thinking")
        effort = self.reasoning_effort or reasoning.effort or None
        budgets = {name: getattr(self, name) for name in BUDGET_FIELDS}
        by_effort = False if effort == "none" or 0 in budgets.values() else None
        switches = self.enable_thinking, reasoning.enabled, thinking.enabled, by_effort
        thinks = next((switch for switch in switches if switch is not None), None)
        for name, budget in budgets.items():
            # A negative budget is no limit. Some templates tell the model its budget themselves.
            if (budget or 0) > 0 and thinks is not False and name not in source:
                raise RequestError(NO_BUDGET, name)
        variables = {
            **budgets,
            "reasoning_effort": effort,
            "enable_thinking": thinks,
            "thinking": thinks,  # DeepSeek's and Kimi's templates read this name.
            "documents": self.documents,
        }
        return {name: value for name, value in variables.items() if value is not None}


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl"
    prompt_field = "messages"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    default_max_tokens = None
    opening: ClassVar[dict[str, Any]] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(
        self,
        front_end: FrontEnd,
        body: ChatBody,
        prompt_ids: list[int],
        plan: ReplyPlan,
    ) -> None:
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        super().__init__(
            front_end,
            body,
            [prompt_ids],
            top_logprobs,
            plan.grammar,
            kept_ids=plan.kept_ids,
            opening=plan.opening,
            # A grammar matches a leading space as text, so its answer must keep that space.
            starts_text=not body.continues and plan.grammar is None,
        )
        self.new_parser = plan.new_parser

    def text_fields(self, text: str, generation: Generation, cursor: Cursor) -> dict[str, Any]:
        if self.new_parser is None:
            if self.stream:
                return {"delta": {"content": text}}
            return {"message": {"role": "assistant", "content": text}}
        if cursor.parser is None:
            cursor.parser, cursor.call_stem = self.new_parser(), uuid.uuid4().hex[:24]
        finish = generation.finish
        deltas = cursor.parser.feed(text)
        deltas += cursor.parser.finish(finish.cuts_short) if finish else []
        name, view = ("delta", as_delta) if self.stream else ("message", as_message)
        called = finish and finish.kind == "stop" and cursor.parser.calls
        return {name: view(deltas, cursor.call_stem)} | (
            {"finish_reason": "tool_calls"} if called else {}
        )

    def logprobs_field(
        self, tokens: list[ScoredToken], generation: Generation, cursor: Cursor
    ) -> dict[str, Any]:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives.items()]}
            for token in tokens
        ]
        return {"content": content}

    def _usage(self, job: Job) -> dict[str, Any]:
        details = {"reasoning_tokens": job.reasoning_tokens}
        return super()._usage(job) | {"completion_tokens_details": details}

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        raw = list(self.token_bytes(token_id))
        return {"token": self.token_text(token_id), "logprob": logprob, "bytes": raw}


def parse_chat(fields: Mapping[str, Any]) -> ChatBody:
    body = parse_fields(fields, ChatBody)
    for message, given in zip(body.messages, fields["messages"], strict=True):
        message.keep_other_keys(given)
    return body


async def prepare_chat(front_end: FrontEnd, fields: Mapping[str, Any]) -> ChatCall:
    body, tokenizer = parse_chat(fields), require_tokenizer(front_end, "messages")
    refuse_misplaced_read(fields, "vllm_xargs")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    prompt = await render_prompt(tokenizer, body)
    return await make_chat_call(front_end, body, prompt, await encode_prompt(tokenizer, prompt))


async def render_prompt(tokenizer: Tokenizer, body: ChatBody) -> str:
    tools = offered_tools(body.tools, body.tool_choice)
    size = len(msgspec.json.encode([body.messages, body.tools, body.documents]))
    return await tokenizer.off_loop(body.render, tokenizer.template, tools, size=size)


async def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Refuses only a prompt that is far beyond the context length."""
    return await tokenizer.off_loop(tokenizer.encode_plain, prompt, "messages", size=len(prompt))


async def make_chat_call(
    front_end: FrontEnd, body: ChatBody, prompt: str, prompt_ids: list[int]
) -> ChatCall:
    """The call for a rendered prompt, with its grammar and its reply's parser."""
    plan = await plan_reply(
        front_end,
        prompt,
        await body.grammar(front_end),
        offered_tools(body.tools, body.tool_choice),
        body.tool_choice,
        parallel=body.parallel_tool_calls is not False,
        separate_reasoning=body.separate_reasoning is not False,
        continued=text_of(body.messages[-1].content or "", "messages") if body.continues else "",
    )
    return ChatCall(front_end, body, prompt_ids, plan)
