"""Puts an answer together from the events of its reply."""

import msgspec

from sgl_disagg_ext.tools.workload.reply import FunctionCall, Piece, Reply, RequestFailed, ToolCall

_decode_ids = msgspec.json.Decoder(list[int] | None).decode


class Transcript(msgspec.Struct):
    ids: list[int] = []
    """Only `/generate` gives them."""
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []

    def add(self, reply: Reply) -> None:
        if reply.piece is None:
            self._add_generated(reply)
        else:
            self._add_piece(reply.piece)

    def _add_generated(self, reply: Reply) -> None:
        """An event repeats the whole answer, except under --incremental-streaming-output."""
        try:
            ids = _decode_ids(reply.output_ids or b"null")
        except msgspec.DecodeError as error:
            raise RequestFailed(f"the reply's output_ids are not token ids ({error})") from None
        text = reply.text or ""
        if ids is None:
            self.text = text if text.startswith(self.text) else self.text + text
        elif self.ids and len(self.ids) + len(ids) == reply.meta_info.completion_tokens:
            self.ids += ids
            self.text += text
        else:
            self.ids, self.text = ids, text

    def _add_piece(self, piece: Piece) -> None:
        self.text += piece.content or ""
        self.reasoning += piece.reasoning_content or ""
        for part in piece.tool_calls or ():
            # In a stream, the parts of a call share its index, and only the first has its name.
            function = part.function or FunctionCall()
            if function.name or not self.tool_calls:
                self.tool_calls.append(ToolCall(part.index, part.id, FunctionCall(function.name)))
            same = [call for call in self.tool_calls if call.index == part.index]
            if whole := (same or self.tool_calls)[-1].function:
                whole.arguments = (whole.arguments or "") + (function.arguments or "")
