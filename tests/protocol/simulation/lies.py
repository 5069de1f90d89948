"""Messages that a faulty peer could send in place of a true one. Each must be noticed."""

from msgspec.structs import replace

from sgl_disagg_ext.protocol import messages as m

FAR = 1 << 24


def lies_for(message):
    """Each is a list of messages."""
    match message:
        case m.Grant(chunk=chunk):
            edges = (
                {"band": 99},
                {"stop_piece": 99},
                {"stop": 0},
                {"stop": FAR},
                {"start": FAR, "stop": FAR + 1},
            )
            changes = [{"chunk": replace(chunk, **each)} for each in edges]
            changes.append({"rows": b"\xff" * len(message.rows)} if chunk.direct else {"slot": FAR})
        case m.Offer(last=True) if message.stops:
            changes = [{"layers": 0}, {"stops": {"kv": FAR}}, {"stops": {"other": 1}}]
            changes += [{"facts": {"weights": "other"}}, *([{"aux": b""}] if message.aux else [])]
            return [*([replace(message, **each)] for each in changes), [message, message]]
        case m.Written(outcome="done"):
            changes = [{"start": FAR}, {"number": FAR}, {"outcome": "skipped"}]
        case m.Request():
            changes = [{"prefix": FAR}, {"facts": {}}, {"tokens": message.tokens + 4}]
        case m.Hello():
            return [[message, message], [replace(message, transport="other")]]
        case m.Open():
            return [[message, message], [message, m.Done(message.generation)], [m.Proof("")]]
        case m.Approach():
            return [[message, message], [m.Matched(0)]]
        case _:
            changes = []
    return [[replace(message, **each)] for each in changes]
