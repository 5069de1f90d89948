"""Reads the replies of the chat and completions endpoints into the form of `/generate`'s."""

import msgspec

from sgl_disagg_ext.tools.workload.bounds import Count
from sgl_disagg_ext.tools.workload.reply import (
    FinishReason,
    Logprob,
    MetaInfo,
    Piece,
    Reply,
    RequestFailed,
    checked_reply,
    error_message,
)


class _ChatToken(msgspec.Struct):
    token: str
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[_ChatToken] | None" = None

    def as_logprob(self) -> Logprob:
        # All fragments of characters have the same text, but their bytes tell them apart.
        name = bytes(self.raw).decode(errors="backslashreplace") if self.raw else self.token
        return self.logprob, name, None


class _Logprobs(msgspec.Struct):
    """The chat endpoint fills `content`, and the completions endpoint fills the rest."""

    content: list[_ChatToken] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []

    def chosen(self) -> list[Logprob]:
        if self.content is not None:
            return [token.as_logprob() for token in self.content]
        pairs = zip(self.token_logprobs, self.tokens, strict=False)
        return [(value, token, None) for value, token in pairs]

    def likeliest(self) -> list[list[Logprob] | None]:
        if self.content is not None:
            return [[t.as_logprob() for t in token.top_logprobs or ()] for token in self.content]
        tops = (top or {} for top in self.top_logprobs)
        return [[(value, token, None) for token, value in top.items()] for top in tops]


class _Choice(msgspec.Struct):
    text: str | None = None
    message: Piece | None = None
    delta: Piece | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    meta_info: MetaInfo | None = None

    @property
    def has_output(self) -> bool:
        if self.delta is None:
            return self.text is not None
        return bool(self.delta.content or self.delta.reasoning_content or self.delta.tool_calls)


class _PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    id: str | None = None
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


_decoder = msgspec.json.Decoder(_Event)


class OpenAiReplyReader:
    """Reads one request's whole reply, or each event of its stream in turn.

    The router drops the option that counts tokens in every event. Each piece of output therefore
    counts as one token, until the stream's last event gives the true number.
    """

    def __init__(self) -> None:
        self._meta = MetaInfo()
        self._pieces = 0

    def read(self, payload: bytes) -> Reply:
        try:
            event = _decoder.decode(payload)
            reply = self._add(event)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise RequestFailed(f"not an OpenAI reply ({error}): {payload[:200]!r}") from None
        if event.error is not None:
            raise RequestFailed(f"server error: {error_message(payload)}")
        return checked_reply(reply)

    def _add(self, event: _Event) -> Reply:
        choice = event.choices[0] if event.choices else _Choice()
        meta = choice.meta_info or msgspec.structs.replace(self._meta, id=event.id or self._meta.id)
        if event.choices:
            self._pieces += choice.has_output
            # SGLang opens a stream at the first token, even if that token has no text yet.
            meta.completion_tokens = max(1, self._pieces)
        if choice.finish_reason and meta.finish_reason is None:
            meta.finish_reason = FinishReason(choice.finish_reason)
        if choice.logprobs:
            meta.output_token_logprobs = choice.logprobs.chosen()
            meta.output_top_logprobs = choice.logprobs.likeliest()
        if usage := event.usage:
            meta.prompt_tokens = usage.prompt_tokens
            meta.completion_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                meta.cached_tokens = usage.prompt_tokens_details.cached_tokens
        self._meta = meta
        text = choice.message.content if choice.message else choice.text
        return Reply(meta, text, piece=choice.message or choice.delta or Piece(choice.text))
