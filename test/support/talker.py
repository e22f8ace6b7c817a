"""A tiny random model with a byte-level tokenizer and a chat template that knows tools."""

import tokenizers
from tiny_models import save_tiny_model
from transformers import PreTrainedTokenizerFast

MARKERS = ["<eos>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = """\
{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
{% for message in messages %}{{ message.role }}: {{ message.content }}\
{% for call in message.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": { {% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}\
{% endfor %} }}</tool_call>{% endfor %}<eos>{% endfor %}\
{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}</think>{% endif %}\
{% endif %}"""


def save_talker(folder):
    """Its vocabulary is larger than its tokenizer's, as real ones are."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [tuple(pair) for pair in ('{"', '":', '",', '"}', "th", "in", "12", "ĊĊ", "ĠĠ", "æĹ")]
    names = [*alphabet, *map("".join, merges)]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: index for index, name in enumerate(names)}, merges)
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(MARKERS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    talker = save_tiny_model("mixtral", folder, vocab_size=277, max_position_embeddings=1024)
    talker.tokenizer = tokenizer
    return talker
