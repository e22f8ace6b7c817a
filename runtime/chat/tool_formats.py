"""The formats of tool calls, by SGLang's names for their parsers and by a template's signs."""

from collections.abc import Mapping

from runtime.chat.calls import framed, gemma, json_calls, pythonic, tagged
from runtime.chat.calls.format import ToolFormat as ToolFormat

FORCED_CALLS = json_calls.LISTED  # What a grammar forces where the model's own format cannot serve.
TOOL_FORMATS: Mapping[str, ToolFormat] = {
    "deepseekv3": json_calls.DEEPSEEK_V3,
    "deepseekv31": json_calls.DEEPSEEK_V31,
    "deepseekv32": tagged.DEEPSEEK_V32,
    "deepseekv4": tagged.DEEPSEEK_V4,
    "deepseekv41": tagged.DEEPSEEK_V41,
    "gemma4": gemma.GEMMA4,
    "glm45": tagged.GLM45,
    "glm": tagged.GLM45,
    "glm47": tagged.GLM47,
    "gpt-oss": framed.GPT_OSS,
    "granite": json_calls.GRANITE,
    "hermes": json_calls.HERMES,
    "inkling": framed.INKLING,
    "kimi_k2": json_calls.KIMI,
    "llama3": pythonic.LLAMA3,
    "minimax-m2": tagged.MINIMAX_M2,
    "mistral": json_calls.MISTRAL,
    "pythonic": pythonic.PYTHONIC,
    "qwen": json_calls.HERMES,
    "qwen25": json_calls.HERMES,
    "qwen3_coder": tagged.QWEN3_CODER,
}
# A template has the first format whose texts it all holds.
_SIGNS = (
    (tagged.QWEN3_CODER, ("<function=", "<parameter=")),
    (tagged.GLM47, ("</arg_key><arg_value>",)),
    (tagged.GLM45, ("<arg_key>", "<arg_value>")),
    (tagged.MINIMAX_M2, ("<minimax:tool_call>",)),
    (tagged.DEEPSEEK_V32, (tagged.DSML, "function_calls")),
    (tagged.DEEPSEEK_V41, (tagged.DSML, " calls>")),
    (tagged.DEEPSEEK_V4, (tagged.DSML,)),
    (gemma.GEMMA4, ("<|tool_call>",)),
    (framed.INKLING, ("<|message_model|>",)),
    (framed.GPT_OSS, ("<|channel|>", "<|message|>")),
    (json_calls.KIMI, ("<|tool_calls_section_begin|>",)),
    (json_calls.HERMES, ("<tool_call>", '"arguments')),  # Other families use the tag without JSON.
    (json_calls.DEEPSEEK_V31, (json_calls.CALL_BEGIN, "thinking")),
    (json_calls.DEEPSEEK_V3, (json_calls.CALL_BEGIN,)),
    (json_calls.GRANITE, ("<|tool_call|>", "<|start_of_role|>")),
    (json_calls.MISTRAL_UNLISTED, ("[TOOL_CALLS]", "[ARGS]")),
    (json_calls.MISTRAL, ("[TOOL_CALLS]",)),
    (pythonic.PYTHONIC, ("[func_name1(",)),
    (pythonic.LLAMA3, ("<|start_header_id|>", '"parameters"')),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    return next((found for found, texts in _SIGNS if all(t in template for t in texts)), None)


def choose_tool_format(name: str, template: str) -> ToolFormat | None:
    """The format that `--tool-call-parser` names. The template picks among its layouts."""
    named, shown = TOOL_FORMATS.get(name), detect_tool_format(template)
    return shown if named is None or (shown and shown.read == named.read) else named


def tool_format_name(found: ToolFormat | None, asked: str) -> str | None:
    """A value of `--tool-call-parser` that gives `found`: `asked`, unless that is `auto`."""
    if found is None or asked != "auto":
        return asked if found else None
    alike = [name for name, one in TOOL_FORMATS.items() if one.read == found.read]
    return next((name for name in alike if TOOL_FORMATS[name] is found), alike[0])
