"""The model's tokenizer and chat template. Encoding runs off the event loop."""

import asyncio
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from distributed.errors import StartupError
from runtime.errors import RequestError

Result = TypeVar("Result")
CHARACTERS_PER_TOKEN = 8  # More than nearly any text has.
CUT_TOKENS = 16  # More than cutting a text short can add.
_PLACEHOLDER = "LOCKSTEP_MESSAGE"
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
        self.eos_token_id: int | None = inner.eos_token_id
        self.pad_token_id: int = (
            inner.eos_token_id if inner.pad_token_id is None else inner.pad_token_id
        )
        added = inner.added_tokens_decoder
        self.special_ids = {*inner.all_special_ids, *(i for i in added if added[i].special)}
        # What steers the model: special tokens, and added ones beyond a character or some spaces.
        self._controls = {
            i: token.content
            for i, token in added.items()
            if token.special or len(token.content.strip()) > 1
        }
        self._context_length = context_length
        # Decoders trim the start of a text, so each token is decoded after this one.
        self._anchor = inner.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))
        self._bytes: dict[int, bytes] = {}
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")

    async def off_loop(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run something that encodes, on the one thread that may."""
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    async def encode(self, texts: Sequence[str], field: str) -> list[list[int]]:
        return await self.off_loop(self._encode, texts, field, True)

    async def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        return await self.off_loop(
            lambda: self.encode_plain(self._render(messages, "messages"), "messages")
        )

    def encode_plain(self, text: str, field: str = "text") -> list[int]:
        return self._encode([text], field, add_special_tokens=False)[0]

    def chat_frame(self, field: str) -> tuple[str, str]:
        """The text before and after a lone user message, up to the reply, with thinking off."""
        message = {"role": "user", "content": _PLACEHOLDER}
        parts = self._render([message], field, enable_thinking=False).split(_PLACEHOLDER)
        if len(parts) != 2:
            raise RequestError(
                "the chat template does not hold a message's text exactly once", field
            )
        return parts[0], parts[1]

    def encode_quoted(self, before: str, text: str, after: str, field: str) -> list[int]:
        """All three as one text, but any control token within `text` is spelled out."""
        ids = self.encode_plain(before + text + after, field)
        opening, closing = (self._count_controls(part) for part in (before, after))
        controls = [index for index, token_id in enumerate(ids) if token_id in self._controls]
        quoted, spell = set(controls[opening : len(controls) - closing]), cache(self._spell)
        return [
            j for index, i in enumerate(ids) for j in (spell(i, field) if index in quoted else [i])
        ]

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. It may be only a part of a character."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def _encode(
        self, texts: Sequence[str], field: str, add_special_tokens: bool
    ) -> list[list[int]]:
        for text in texts:
            self._refuse_if_overlong(text, field)
        encoded = self._inner(list(texts), add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def _refuse_if_overlong(self, text: str, field: str) -> None:
        """Try ever longer starts of a huge text, so that refusing it costs no more than one fit."""
        size = CHARACTERS_PER_TOKEN * self._context_length
        while size < len(text):
            if (
                len(self._inner(text[:size], verbose=False)["input_ids"])
                > self._context_length + CUT_TOKENS
            ):
                limit = self._context_length
                raise RequestError(
                    f"{len(text)} characters cannot fit the context length, {limit} tokens", field
                )
            size *= 2

    def _count_controls(self, text: str) -> int:
        return sum(token_id in self._controls for token_id in self.encode_plain(text))

    def _spell(self, token_id: int, field: str) -> list[int]:
        name = self._controls[token_id]
        if any(map(self._count_controls, name)):
            raise RequestError(f"{name!r} is a special token that cannot be written as text", field)
        return [i for character in name for i in self.encode_plain(character)]

    def _render(self, messages: list[dict[str, Any]], field: str, **variables: Any) -> str:
        if self._inner.chat_template is None:
            raise RequestError("this model has no chat template", field)
        try:
            render = self._inner.apply_chat_template
            return str(render(messages, tokenize=False, add_generation_prompt=True, **variables))
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template failed: {error}", field) from error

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
