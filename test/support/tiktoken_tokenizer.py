"""A tokenizer of Kimi's kind: a program beside a tiktoken.model, with no tokenizer.json."""

import base64
import json
import shutil
from pathlib import Path
from typing import ClassVar

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

PIECES = [bytes([byte]) for byte in range(256)] + [b'{"', b'":', b"th", b"in", b"\xe6\x97"]
CALL_MARKERS = [
    f"<|tool_{name}|>"
    for name in (
        "calls_section_begin",
        "calls_section_end",
        "call_begin",
        "call_argument_begin",
        "call_end",
    )
]
TEMPLATE = """\
{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
{% for message in messages %}{{ message.role }}: {{ message.content }}\
{% if message.tool_calls %}<|tool_calls_section_begin|>{% endif %}<|im_end|>{% endfor %}\
assistant:{% if not thinking %}<think></think>{% endif %}"""


class TiktokenTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **settings):
        ranks, self.letters = load_tiktoken_bpe(vocab_file), bytes_to_unicode()
        self.words = tiktoken.Encoding(
            "", pat_str=r"\s?\S+|\s", mergeable_ranks=ranks, special_tokens={}
        )
        self.names = [piece.decode("latin-1").translate(self.letters) for piece in ranks]
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(self.names)

    def get_vocab(self):
        return {name: index for index, name in enumerate(self.names)}

    def _tokenize(self, text):
        return [self.names[index] for index in self.words.encode(text)]

    def _convert_token_to_id(self, token):
        return self.names.index(token)

    def _convert_id_to_token(self, index):
        return self.names[index] if index < len(self.names) else None

    def convert_tokens_to_string(self, tokens):
        byte_of = {letter: byte for byte, letter in self.letters.items()}
        return bytes(map(byte_of.get, "".join(tokens))).decode(errors="replace")

    def apply_chat_template(self, conversation, tools=None, thinking=True, **options):
        return super().apply_chat_template(conversation, tools=tools, thinking=thinking, **options)


def write_tokenizer(folder):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    shutil.copy(Path(__file__), folder / "tokenization_own.py")
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    added = enumerate(["<|im_end|>", "<think>", "</think>", *CALL_MARKERS], len(PIECES))
    settings = {
        "tokenizer_class": "TiktokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_own.TiktokenTokenizer", None]},
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {
            index: {"content": name, "special": name == "<|im_end|>"} for index, name in added
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
