"""Calls as each family's published chat template writes them, apart from the product's layouts."""

import json

from runtime.chat.tool_formats import TOOL_FORMATS, detect_tool_format

BAR, DSML = (
    "\N{FULLWIDTH VERTICAL LINE}",
    "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}",
)


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def bare(value):
    return value if isinstance(value, str) else dumps(value)


def deepseek(words):
    return f"<{BAR}tool {words}{BAR}>".replace(" ", "▁")


def listed(calls):
    return dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


def each(write, begin="", between="", end=""):
    return lambda calls: begin + between.join(write(*call) for call in calls) + end


def qwen3_coder(name, arguments):
    # The template prints a scalar with Python's spelling.
    texts = {k: dumps(v) if isinstance(v, list | dict) else v for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def glm(gap):
    def write(name, arguments):
        body = "".join(
            f"<arg_key>{key}</arg_key>{gap}<arg_value>{bare(value)}</arg_value>{gap}"
            for key, value in arguments.items()
        )
        return f"<tool_call>{name}{gap}{body}</tool_call>"

    return each(write, between=gap)


def invoke(block, prefix):
    def parameter(key, value):
        kind = f' string="{dumps(isinstance(value, str))}"' if prefix else ""
        return f'<{prefix}parameter name="{key}"{kind}>{bare(value)}</{prefix}parameter>\n'

    def write(name, arguments):
        body = "".join(parameter(*member) for member in arguments.items())
        return f'<{prefix}invoke name="{name}">\n{body}</{prefix}invoke>\n'

    return each(write, f"<{block}>\n", end=f"</{block}>")


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def kimi(calls):
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{dumps(arguments)}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def inkling(name, arguments):
    call = dumps({"name": name, "args": arguments}, separators=(",", ":"))
    return f"{name}<|content_invoke_tool_json|>{call}<|end_message|>"


def harmony(name, arguments):
    return (
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
    )


CALL, SEPARATOR, CALL_END = map(deepseek, ("call begin", "sep", "call end"))
WRITERS = {
    "deepseekv3": each(
        lambda n, a: f"{CALL}function{SEPARATOR}{n}\n```json\n{dumps(a)}\n```{CALL_END}",
        deepseek("calls begin"),
        "\n",
        deepseek("calls end"),
    ),
    "deepseekv31": each(
        lambda n, a: f"{CALL}{n}{SEPARATOR}{dumps(a)}{CALL_END}",
        deepseek("calls begin"),
        end=deepseek("calls end"),
    ),
    "deepseekv32": invoke(DSML + "function_calls", DSML),
    "deepseekv4": invoke(DSML + "tool_calls", DSML),
    "deepseekv41": invoke(f"{DSML} calls", f"{DSML} "),
    "gemma4": each(lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>"),
    "glm45": glm("\n"),
    "glm47": glm(""),
    "gpt-oss": each(harmony, between="<|start|>assistant"),
    "granite": lambda calls: "<|tool_call|>" + listed(calls),
    "hermes": each(
        lambda n, a: f"<tool_call>\n{dumps({'name': n, 'arguments': a})}\n</tool_call>",
        between="\n",
    ),
    "inkling": each(inkling, between="<|message_model|>"),
    "kimi_k2": kimi,
    "llama3": each(lambda n, a: dumps({"name": n, "parameters": a}), between="; "),
    "minimax-m2": invoke("minimax:tool_call", ""),
    "mistral": lambda calls: "[TOOL_CALLS]" + listed(calls),
    "mistral-3.2": each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}"),
    "pythonic": each(python, "[", ", ", "]"),
    "qwen3_coder": each(qwen3_coder, between="\n"),
}
FORMATS = {**TOOL_FORMATS, "mistral-3.2": detect_tool_format("[TOOL_CALLS][ARGS]")}
