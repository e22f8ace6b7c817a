"""The chat template, and the formats in which the model then replies."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from distributed.errors import StartupError
from runtime.chat.messages import Message, template_messages
from runtime.chat.reasoning import ReasoningFormat, choose_reasoning_format, reasoning_format_name
from runtime.chat.tool_formats import (
    FORCED_CALLS,
    TOOL_FORMATS,
    choose_tool_format,
    tool_format_name,
)
from runtime.errors import RequestError
from runtime.text.roles import in_shown_roles
from runtime.text.tool_prompts import (
    Coverage,
    Tools,
    Turn,
    fill_gaps,
    probe_coverage,
    with_call_ids,
    with_text_defaults,
    without_headers,
)

logger = logging.getLogger(__name__)
_BUILT_IN = Path(__file__).with_name("templates")
_PLACEHOLDER = "LOCKSTEP_MESSAGE"


class TemplateOptions(NamedTuple):
    path: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None
    built_in: tuple[str, ...] = ()  # The parts of the template to use if the tokenizer has none.


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: TemplateOptions) -> None:
        """`tokenizer` is a transformers tokenizer, not this package's `Tokenizer`."""
        self._tokenizer = tokenizer
        # `chat_template_kwargs` may not use these names: they control rendering itself.
        # A subclass may name the template's variables too, as Kimi's does `thinking`.
        base = [one for one in type(tokenizer).__mro__ if "apply_chat_template" in vars(one)][-1]
        usual = inspect.signature(vars(base)["apply_chat_template"])
        self._reserved = {*usual.parameters, "messages"}
        self._reserved.remove("documents")
        if options.path is not None:
            tokenizer.chat_template = _read_template(options.path)
        elif options.built_in and not tokenizer.chat_template:
            files = (_BUILT_IN / f"{name}.jinja" for name in options.built_in)
            tokenizer.chat_template = "".join(file.read_text("utf-8") for file in files)
        own = tokenizer.chat_template or ""
        sources = "".join(own.values()) if isinstance(own, dict) else own
        self._coverage = probe_coverage(self._try_render)
        self._shows = cache(self._probe_roles)
        self.tool_format = choose_tool_format(options.tool_call_parser, sources)
        found = self.tool_format
        self._tools_warning = None  # Logged when tools are first offered.
        if self.tool_format is None:
            outcome = "calls will be returned as content"
            if not self._coverage.tools:
                self.tool_format, outcome = TOOL_FORMATS["hermes"], "the prompt asks for hermes"
            self._tools_warning = (
                f"The chat template shows no known format of tool calls, so {outcome}; "
                "--tool-call-parser names a format"
            )
        self.reasoning_format = choose_reasoning_format(options.reasoning_parser, sources)
        if self.tool_format and self.tool_format.frames:
            self.reasoning_format = ReasoningFormat.of(self.tool_format.frames)
        self.resolved_flags = {
            "tool_call_parser": tool_format_name(found, options.tool_call_parser),
            "reasoning_parser": reasoning_format_name(
                self.reasoning_format, options.reasoning_parser
            ),
        }
        if options.path is not None:
            self._check_syntax(options.path)

    def source(self, tools: list[dict[str, Any]] | None, field: str) -> str:
        try:
            return str(self._tokenizer.get_chat_template(None, tools))
        except ValueError as error:
            raise RequestError(
                "this model has no chat template; set --chat-template", field
            ) from error

    def render(
        self,
        messages: list[dict[str, Any]],
        field: str,
        variables: Mapping[str, Any],
        **options: Any,
    ) -> str:
        source = self.source(tools := options.get("tools"), field)
        for name in variables.keys() & self._reserved:
            raise RequestError("this is not a template's variable", f"chat_template_kwargs.{name}")
        if variables.get("documents") and "documents" not in source:
            raise RequestError("this model's chat template reads no documents", "documents")
        if tools and self._tools_warning:
            logger.warning(self._tools_warning)
            self._tools_warning = None
        messages = in_shown_roles(messages, self._shows)
        if self.tool_format and self.tool_format.call_id:
            messages = with_call_ids(messages, self.tool_format.call_id)
        layout = (self.tool_format or FORCED_CALLS).layout

        def apply(turns: list[Turn], tools: Tools, coverage: Coverage) -> str:
            turns = fill_gaps(turns, tools, coverage, layout)
            return self._apply(turns, field, **options | {"tools": tools}, **variables)

        try:
            return apply(messages, tools, self._coverage)
        except RequestError:
            # Clients resend their tools and history, so a refusal would block them for ever.
            for plainer in self._plainer_forms(messages, tools):
                with suppress(RequestError):
                    return apply(*plainer)
            raise

    def _plainer_forms(
        self, turns: list[Turn], tools: Tools
    ) -> Iterator[tuple[list[Turn], Tools, Coverage]]:
        frames = self.reasoning_format and self.reasoning_format.frames
        plain = without_headers(turns, frames) if frames else turns, with_text_defaults(tools)
        if plain != (turns, tools):
            yield *plain, self._coverage
        if any("tool_calls" in turn for turn in turns):
            yield *plain, self._coverage._replace(calls=False, results=False)

    def _probe_roles(self, roles: tuple[str, ...]) -> bool:
        turns = [{"role": role, "content": f"{_PLACEHOLDER}_{i}"} for i, role in enumerate(roles)]
        try:
            prompt = self._apply(turns, "messages", add_generation_prompt=True)
        except RequestError:
            return False
        return all(turn["content"] in prompt for turn in turns)

    def _apply(self, messages: list[dict[str, Any]], field: str, /, **arguments: Any) -> str:
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, tokenize=False, **arguments))
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template failed: {error!s:.500}", field) from error

    def frame(self, field: str) -> tuple[str, str]:
        """The text before and after a lone user message, up to the reply, with thinking off."""
        message = {"role": "user", "content": _PLACEHOLDER}
        prompt = self.render(
            [message], field, {"enable_thinking": False}, add_generation_prompt=True
        )
        if len(parts := prompt.split(_PLACEHOLDER)) != 2:
            raise RequestError(
                "the chat template does not hold a message's text exactly once", field
            )
        return parts[0], parts[1]

    def _try_render(self, messages: list[Message], tools: list[dict[str, Any]]) -> str | None:
        try:
            turns = template_messages(messages, self.source(tools, "messages"))
            return self._apply(turns, "messages", tools=tools)
        except RequestError:
            return None

    def _check_syntax(self, path: str) -> None:
        try:
            self.frame("messages")
        except RequestError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise StartupError(
                    f"--chat-template {path}, line {cause.lineno}: {cause.message}"
                ) from error


def _read_template(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig")
        source = json.loads(text)["chat_template"] if path.lower().endswith(".json") else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(
            f"--chat-template must be a UTF-8 file of Jinja, or of JSON with a `chat_template`: "
            f"{path}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(source, str) or "messages" not in source:
        raise StartupError(f"--chat-template {path} is not a template: it never reads `messages`")
    return source
