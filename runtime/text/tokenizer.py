"""The model's tokenizer. Encoding runs off the event loop."""

import asyncio
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from model_executor.planning.config import ExecutorConfig
from model_executor.startup.phases import phase
from runtime.errors import RequestError, batch_item
from runtime.text.loading import fetch_tokenizer, load_pretrained, read_settings
from runtime.text.template import ChatTemplate, TemplateOptions

Result = TypeVar("Result")
CHARACTERS_PER_TOKEN = 8  # A high estimate: nearly all text averages fewer.
CUT_TOKENS = 16  # A bound on the extra tokens that truncating a text in mid-word can produce.
MAX_CALL_TOKENS = 2**22
# Texts longer than this are encoded on a second thread, so that short ones do not wait for them.
LONG_CHARACTERS = 2**17
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


def load_tokenizer(flags: Namespace, config: ExecutorConfig) -> "Tokenizer | None":
    if flags.skip_tokenizer_init:
        return None
    with phase("Loading the tokenizer"):
        path = flags.tokenizer_path or flags.model_path
        commit = flags.revision if path == flags.model_path else None
        folder = fetch_tokenizer(path, commit, flags.trust_remote_code)
        options = TemplateOptions(
            flags.chat_template,
            flags.tool_call_parser,
            flags.reasoning_parser,
            config.target.spec.chat_template,
        )
        tokenizer = Tokenizer(
            folder, flags.trust_remote_code, config.limits.context_length, options
        )
    pad = tokenizer.pad_token_id
    if pad is not None and pad >= config.target.spec.vocab_size:
        tokenizer.pad_token_id = None  # It was added to the tokenizer, and has no embedding.
    return tokenizer


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        context_length: int,
        template: TemplateOptions | None = None,
    ) -> None:
        self._inner = inner = load_pretrained(folder, trust_remote_code)
        self.template = ChatTemplate(inner, template or TemplateOptions())
        # transformers 5 ignores `add_bos_token` beside a tokenizer.json, and DeepSeek relies on it.
        wants_bos = read_settings(folder).get("add_bos_token")
        self._bos_token_id: int | None = inner.bos_token_id if wants_bos else None
        self.eos_token_id: int | None = inner.eos_token_id
        self.pad_token_id: int | None = inner.pad_token_id
        added = inner.added_tokens_decoder
        # One more than the highest id. The model's vocabulary may be larger or smaller.
        self.size: int = max(len(inner), max(added, default=0) + 1)
        self.special_ids = {*inner.all_special_ids, *(i for i in added if added[i].special)}
        self.added_ids = {token.content: i for i, token in added.items()}
        # Control tokens are the special tokens, and added ones other than a character or spaces.
        self._controls = {
            i: token.content
            for i, token in added.items()
            if token.special or len(token.content.strip()) > 1
        }
        self._context_length = context_length
        # Decoders strip a text's leading space, so each token is decoded after this anchor token.
        self._anchor = inner.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))
        self._bytes: dict[int, bytes] = {}
        # llguidance builds its vocabulary from this JSON.
        backend = getattr(inner, "backend_tokenizer", None)
        self.as_json: str = backend.to_str() if backend is not None else self._byte_level_json()
        self._short, self._long = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def off_loop(self, function: Callable[..., Result], *arguments: Any, size: int) -> Result:
        """Run `function` on a tokenizer thread, chosen by the `size` of its text in characters."""
        threads = self._long if size > LONG_CHARACTERS else self._short
        return await asyncio.wrap_future(threads.submit(function, *arguments))

    async def encode(
        self,
        texts: Sequence[str],
        field: str,
        add_special_tokens: bool = True,
        must_fit: bool = True,
        is_capped: bool = True,
    ) -> list[list[int]]:
        size, encoded, total = sum(map(len, texts)), list[list[int]](), 0
        most = MAX_CALL_TOKENS * (CHARACTERS_PER_TOKEN if must_fit else 1)
        if is_capped and size > most:
            raise RequestError(f"a call's texts may have {most} characters", field)
        for part in _in_parts(texts):  # Encoding in parts bounds the tokenizer's memory.
            tokens = await self.off_loop(
                self._encode, part, field, add_special_tokens, must_fit, len(encoded), size=size
            )
            total += sum(map(len, tokens))
            if is_capped and total > MAX_CALL_TOKENS:
                raise RequestError(f"a call's texts may have {MAX_CALL_TOKENS} tokens", field)
            encoded += tokens
        return encoded

    async def decode(self, sequences: Sequence[list[int]], skip_special: bool) -> list[str]:
        def decode_one(token_ids: list[int]) -> str:
            return b"".join(self.text_bytes(token_ids, skip_special)).decode(errors="replace")

        size = CHARACTERS_PER_TOKEN * sum(map(len, sequences))
        return await self.off_loop(lambda: [*map(decode_one, sequences)], size=size)

    def encode_plain(self, text: str, field: str = "text") -> list[int]:
        return self._encode([text], field, add_special_tokens=False)[0]

    def encode_quoted(self, before: str, text: str, after: str, field: str) -> list[int]:
        """Encode `before + text + after`, with any control token in `text` as ordinary text."""
        ids = self.encode_plain(before + text + after, field)
        opening, closing = (self._count_controls(part) for part in (before, after))
        controls = [index for index, token_id in enumerate(ids) if token_id in self._controls]
        quoted, spell = set(controls[opening : len(controls) - closing]), cache(self._spell)
        return [
            j for index, i in enumerate(ids) for j in (spell(i, field) if index in quoted else [i])
        ]

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text, which may be only part of a character."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._find_bytes(token_id)
        return known

    def first_token_bytes(self, token_id: int) -> bytes:
        """`token_bytes` for a text's first token, less any space that the tokenizer prefixes."""
        raw = self.token_bytes(token_id)
        if not raw.startswith(b" "):
            return raw
        alone = self._inner.decode([token_id], clean_up_tokenization_spaces=False)
        kept_spaces = len(alone) - len(alone.lstrip(" "))
        return b" " * kept_spaces + raw.lstrip(b" ")

    def text_bytes(self, token_ids: Sequence[int], skip_special: bool) -> list[bytes]:
        """The bytes that each token contributes when `token_ids` are decoded as a whole text."""
        hidden = self.special_ids if skip_special else set()
        pieces = [b"" if i in hidden else self.token_bytes(i) for i in token_ids]
        first = next((index for index, piece in enumerate(pieces) if piece), None)
        if first is not None:
            pieces[first] = self.first_token_bytes(token_ids[first])
        return pieces

    def _encode(
        self,
        texts: Sequence[str],
        field: str,
        add_special_tokens: bool,
        must_fit: bool = True,
        first_item: int = 0,
    ) -> list[list[int]]:
        for index, text in enumerate(texts if must_fit else (), start=first_item):
            with batch_item(index):
                self._refuse_if_overlong(text, field)
        encoded = self._inner(list(texts), add_special_tokens=add_special_tokens, verbose=False)
        sequences, bos = list(encoded["input_ids"]), self._bos_token_id
        if add_special_tokens and bos is not None:
            return [ids if ids[:1] == [bos] else [bos, *ids] for ids in sequences]
        return sequences

    def _refuse_if_overlong(self, text: str, field: str) -> None:
        """Refuse a text far beyond the context length, by encoding only prefixes of it."""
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

    def _decode(self, token_ids: list[int]) -> str:
        ids = self._anchor + token_ids
        return str(self._inner.decode(ids, clean_up_tokenization_spaces=False))

    def _byte_level_json(self) -> str:
        """A fast tokenizer with the same bytes for each token. Grammars need no merges."""
        from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

        spelling = {byte: character for character, byte in _BYTE_OF.items()}
        added = {i: name for name, i in self.added_ids.items()}
        vocabulary = {
            added.get(i) or self._find_bytes(i).decode("latin-1").translate(spelling): i
            for i in range(self.size)
        }
        vocabulary.pop("", None)
        fast = Tokenizer(models.BPE(vocabulary, []))
        fast.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        fast.decoder = decoders.ByteLevel()
        fast.add_tokens([AddedToken(added[i], special=i in self.special_ids) for i in added])
        return str(fast.to_str())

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


def _in_parts(texts: Sequence[str]) -> Iterator[list[str]]:
    part, size = list[str](), 0
    for text in texts:
        if part and size + len(text) > LONG_CHARACTERS:
            yield part
            part, size = [], 0
        part.append(text)
        size += len(text)
    if part:
        yield part
