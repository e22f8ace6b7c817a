"""The model's tokenizer and chat template. Encoding runs off the event loop."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from distributed.errors import StartupError
from runtime.errors import RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool, context_length: int) -> None:
        from transformers import AutoTokenizer  # Takes seconds, so it overlaps the ranks' start.

        advice = "pass --tokenizer-path or --skip-tokenizer-init"
        # Given only a config.json, transformers would build a tokenizer with no vocabulary.
        if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*")):
            raise StartupError(f"{folder} has no tokenizer files; {advice}")
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # Each kind of damaged file raises its own kind.
            cause = " ".join(str(error).split())
            raise StartupError(
                f"cannot load the tokenizer in {folder}: {cause}; {advice}"
            ) from error
        inner = self._inner
        self.eos_token_ids = {inner.eos_token_id} - {None}
        added = inner.added_tokens_decoder
        self.special_ids = {*inner.all_special_ids, *(i for i in added if added[i].special)}
        self._most_characters = context_length * max(map(len, inner.get_vocab()))
        # Decoders trim the start of a text, so each token is decoded after this one.
        self._anchor = inner.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))
        self._bytes: dict[int, bytes] = {}
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")

    async def encode(self, texts: Sequence[str], field: str) -> list[list[int]]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._worker, self._encode, texts, field, True)

    async def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._worker, self._encode_chat, messages)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. It may be only a part of a character."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def _encode(
        self, texts: Sequence[str], field: str, add_special_tokens: bool
    ) -> list[list[int]]:
        if (longest := max(map(len, texts))) > self._most_characters:
            raise RequestError(f"{longest} characters cannot fit the context length", field)
        encoded = self._inner(list(texts), add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def _encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if self._inner.chat_template is None:
            raise RequestError("this model has no chat template; use /v1/completions", "messages")
        try:
            text = self._inner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused them: {error}", "messages") from error
        return self._encode([text], "messages", add_special_tokens=False)[0]

    def _decode(self, token_ids: list[int]) -> str:
        ids = self._anchor + token_ids
        return str(self._inner.decode(ids, clean_up_tokenization_spaces=False))

    def _find_bytes(self, token_id: int) -> bytes:
        name = self._inner.convert_ids_to_tokens(token_id)
        if name is None:  # Embedding tables are often padded past the last token.
            return b""
        text = self._decode([token_id])[self._anchor_length :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
