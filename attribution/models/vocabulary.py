"""Text to token ids, and token ids to the bytes that they stand for."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import xxhash
from jinja2 import TemplateError
from transformers.convert_slow_tokenizer import bytes_to_unicode

from attribution.inputs.arguments import one_row, scalar
from attribution.inputs.limits import TARGETS, check_prompt_length
from graphs.schema.tokens import Shape, quote, shape_of, token_text

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LISTED = 20
_GAP = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for a message


def _read_by(tokenizer: Any, kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Refuses an argument that the chat template never mentions, which it would pass over in silence."""
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f'the chat template\'s arguments are {kwargs!r:.60}: give them as {{"name": value}}')
    known = set(re.findall(r"\w+", str(tokenizer.chat_template or ""))) - {"messages"}
    if unknown := [name for name in kwargs or () if name not in known]:
        raise ValueError(
            f"the model has no chat template that takes the argument {unknown[0]!r}: check its spelling, or "
            "leave it out"
        )
    return kwargs or {}


class Vocabulary:
    def __init__(
        self,
        tokenizer: Any,
        whole_config: Any,
        generation_ends: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        config = whole_config.get_text_config()
        self._tokenizer = tokenizer
        self._template_kwargs = {"add_generation_prompt": True, **_read_by(tokenizer, chat_template_kwargs)}
        self.size: int = config.vocab_size
        self.n_spelled = min(self.size, len(tokenizer))  # a model may pad its embedding past the tokenizer
        candidates = (tokenizer.bos_token_id, config.bos_token_id, tokenizer.eos_token_id)
        usable = [token for token in candidates if isinstance(token, int) and 0 <= token < self.size]
        if not usable:
            raise ValueError(
                "the tokenizer has no BOS or EOS token to start a prompt with: set its bos_token"
            )
        self.bos = usable[0]
        self.ends: set[int | None] = set()
        named = [getattr(source, "eos_token_id", None) for source in (tokenizer, config, whole_config)]
        for ends in (*named, generation_ends):
            self.ends.update(ends if isinstance(ends, list) else [ends])
        # Users of a tokenizer that has no padding token pad with its EOS.
        self._pads = [tokenizer.pad_token_id, getattr(config, "pad_token_id", None), tokenizer.eos_token_id]
        self._added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        self.special = frozenset(
            [self.bos, *(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)]
        )
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._byte_level = "ByteLevel" in repr(decoder)

    @cached_property
    def identity(self) -> str:
        """A hash of its tokens, their ids and the one that starts a prompt."""
        pieces = self._tokenizer.convert_ids_to_tokens(list(range(self.n_spelled)))
        return xxhash.xxh3_128_hexdigest(ascii((pieces, sorted(self._added), self.bos)).encode())

    @property
    def pieces(self) -> list[str]:
        """Its tokens by id, without any that a user has added after them, such as one for padding."""
        return self._tokenizer.convert_ids_to_tokens(list(range(min(self.size, self._tokenizer.vocab_size))))

    def encode(self, text: str, as_prompt: bool = False) -> list[int]:
        """Token ids, with nothing added, or `as_prompt` with what the tokenizer's own call adds."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode at character {error.start}: give it as UTF-8"
            ) from None
        return self._tokenizer(text, add_special_tokens=as_prompt, verbose=False)["input_ids"]

    def chat_text(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The chat up to the assistant's turn. A last message of the assistant's is the start of that turn.

        It is added after the template, which would close the turn and might trim its spaces.
        """
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise ValueError(f"{message!r} is not a message: give each a role and a content, as text")
        if not self._tokenizer.chat_template:
            raise ValueError("the model's tokenizer has no chat template: give the prompt as plain text")
        turns = [dict(message) for message in messages]
        prefill = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
        if not turns:
            raise ValueError("the chat has only the assistant's answer: put a user's message before it")
        try:
            return (
                self._tokenizer.apply_chat_template(turns, tokenize=False, **self._template_kwargs) + prefill
            )
        except TemplateError as error:
            raise ValueError(
                f"the model's chat template refuses these messages ({error}): change their roles"
            ) from error

    def template_positions(self, token_ids: Sequence[int]) -> set[int]:
        """Where a prompt has the chat template's own tokens, such as roles and a default system message."""
        spellings = list(map(self.bytes_of, token_ids))
        ends = list(accumulate(map(len, spellings)))
        found: set[int] = set()
        for piece in self._template_pieces:
            for match in re.finditer(re.escape(piece), b"".join(spellings)):
                found.update(range(bisect_right(ends, match.start()), bisect_right(ends, match.end())))
        return found

    @cached_property
    def _template_pieces(self) -> set[bytes]:
        """What the template writes around the messages of a few chats, cut before each added token."""
        cuts = "|".join([_GAP, *(f"(?={re.escape(text)})" for text in self._added.values())])
        pieces = set()
        for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
            with suppress(ValueError):  # a template may refuse a system message, and a model may have none
                pieces.update(re.split(cuts, self.chat_text([{"role": r, "content": _GAP} for r in roles])))
        return {piece.encode() for piece in pieces if len(piece.strip()) > 1}

    def bytes_of(self, token: int) -> bytes:
        """A token's own bytes. Decoding it alone would lose a leading space or half a character."""
        if token in self._added:
            text = self._added[token]  # Gemma's runs of spaces are added tokens
            return (text if self._byte_level or text.strip(_SPACE) else " " * len(text)).encode()
        piece = self._tokenizer.convert_ids_to_tokens(token) if token < self.n_spelled else None
        if piece is None:
            return f"<unused {token}>".encode()
        if self._byte_level:
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace(_SPACE, " ").encode()

    def ordinary(self) -> list[int]:
        """The tokens that text is made of."""
        return [token for token in range(self.n_spelled) if token not in self._added and token != self.bos]

    def text_of(self, token: int) -> str:
        return token_text(self.bytes_of(token))

    def checked(self, token: Any) -> int:
        token = scalar(token)
        if isinstance(token, bool) or not isinstance(token, int):
            raise ValueError(f"{token!r:.60} is not a token id: give a whole number")
        if not 0 <= token < self.size:
            raise ValueError(f"token id {token} does not exist: the model has ids 0-{self.size - 1}")
        return token

    def check_not_padded(self, tokens: Sequence[Any]) -> None:
        """Refuses ids that have padding at either end. One BOS may come first, even if it also pads."""
        is_pad = [type(token) is int and token in self._pads for token in tokens]
        if all(is_pad):
            return
        if is_pad[-1] or (is_pad[0] and (is_pad[1] or tokens[0] != self.bos)):
            side, token = ("end", tokens[-1]) if is_pad[-1] else ("start", tokens[0])
            raise ValueError(
                f"the token ids {side} with {token} ({quote(self.text_of(token))}), which is padding: drop "
                "it, or give the tokenizer's whole output, with its attention_mask. If the model should read "
                "it, give the prompt as text, or with a mask of 1s"
            )

    def single(self, token: Any) -> int:
        """The id of the token whose text is exactly that. Nothing is guessed: `Sally` is not ` Sally`."""
        given = one_row(token, "tokens", TARGETS)
        if len(given) != 1:
            raise ValueError(f"there are {len(given):,} tokens where one is needed: give exactly one")
        if not isinstance(text := given[0], str):
            return self.checked(text)
        check_prompt_length(len(text))
        pieces = self.encode(text)
        if len(pieces) == 1 and self.text_of(pieces[0]) == text:
            return self.checked(pieces[0])
        if text.encode() in self.by_spelling:  # SentencePiece puts a space before what it encodes
            return self.by_spelling[text.encode()]
        if not pieces:
            raise ValueError(f"{quote(text)} has no tokens: give exactly one")
        listed = ", ".join(quote(self.text_of(piece)) for piece in pieces[:_LISTED])
        near = (other for other in (f" {text}", text.rstrip()) if other.encode() in self.by_spelling)
        remedy = next(
            (f"{quote(other)} is one token" for other in near), "give one of those, such as the first"
        )
        if len(pieces) == 1:
            raise ValueError(f"no token has the text {quote(text)}, which is read as {listed}: give that")
        raise ValueError(f"{quote(text[:200])} is {len(pieces)} tokens ({listed}), not one: {remedy}")

    def continuation(self, text: str) -> list[int]:
        """The tokens that spell exactly this text after other text, or none if no tokens do."""
        check_prompt_length(len(text))
        if text.encode() in self.by_spelling:
            return [self.single(text)]
        for before in ("", "\n"):  # SentencePiece puts a space before the start of a text
            pieces = self.encode(before + text)[len(self.encode(before)) :]
            if b"".join(map(self.bytes_of, pieces)) == text.encode():
                return pieces
        return []

    @cached_property
    def by_spelling(self) -> dict[bytes, int]:
        """Of two with one spelling it has the later, since tokens for raw bytes come first."""
        return {self.bytes_of(token): token for token in range(self.n_spelled)}

    @cached_property
    def shapes(self) -> list[int]:
        """By token id, a number that the tokens of one `Shape` share. It is -1 for any that is no text."""
        numbers: dict[Shape, int] = {}
        found = [-1] * self.size
        for spelling, token in self.by_spelling.items():
            if token not in self._added and token != self.bos:
                found[token] = numbers.setdefault(shape_of(spelling), len(numbers))
        return found
