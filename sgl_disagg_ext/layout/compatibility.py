"""Whether a decode rank can be fed by a prefill server. Every refusal shows both values."""

from collections import Counter
from collections.abc import Sequence

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Layout, Part, Shard

DRAFT_AUX = "output_hidden_states"

BufferKey = tuple[str, int]


def check_pair(source: Layout, target: Layout) -> None:
    """Compare what both hold. A pipeline stage need not hold everything."""
    for fact in sorted(source.model.keys() | target.model.keys()):
        _require_equal(f"the model's {fact}", source.model.get(fact), target.model.get(fact))
    for wanted in target.streams:
        offered = source.stream(wanted.name)
        if offered is None:
            continue
        pairs = [
            (f"{wanted.name}/{ours.name}", theirs, ours)
            for ours in wanted.parts
            for theirs in offered.parts
            if theirs.name == ours.name and not set(theirs.layers).isdisjoint(ours.layers)
        ]
        for what, theirs, ours in pairs:
            _require_equal(f"the dtype of {what}", theirs.dtype, ours.dtype)
            _require_equal(f"the byte order within a page of {what}", theirs.order, ours.order)
        if offered.row_tokens != wanted.row_tokens and source.page_size != target.page_size:
            raise LayoutError(
                f"the contents of {wanted.name} depend on the page size: prefill has "
                f"{source.page_size}, decode has {target.page_size}; give both one --page-size"
            )
        _require_equal(
            f"the number of tokens in a row of {wanted.name}", offered.row_tokens, wanted.row_tokens
        )
        for what, theirs, ours in pairs:
            if theirs.stripe_rows and ours.stripe_rows:
                raise LayoutError(
                    f"only one side may spread the tokens of {what} over its ranks: prefill shards "
                    f"its KV over {theirs.group}, decode has --dcp-size {ours.group}"
                )
            if (theirs.opaque or ours.opaque) and source.tp_size != target.tp_size:
                raise LayoutError(
                    f"{what} can only be copied whole, at equal TP: prefill has TP "
                    f"{source.tp_size}, decode has TP {target.tp_size}"
                )
            _require_equal(f"the shape of {what}", _shape(theirs), _shape(ours))


def check_depth(prefill_pp: int, decode_pp: int) -> None:
    if decode_pp not in (1, prefill_pp):
        raise LayoutError(
            f"decode needs no pipeline or the same as prefill: prefill has PP {prefill_pp}, "
            f"decode has PP {decode_pp}"
        )


def check_sources(stages: Sequence[Shard], target: Shard) -> None:
    """Check a decode rank against one rank of each prefill stage, in stage order."""
    check_depth(len(stages), target.position.pp_size)
    feeding = stages if target.position.pp_size == 1 else [stages[target.position.pp_rank]]
    for stage in feeding:
        check_pair(stage.layout, target.layout)
    offered = [key for stage in feeding for key in _buffer_keys(stage.layout)]
    _require_same_buffers(offered, _buffer_keys(target.layout))
    drafted = {key for stage in feeding for key in _buffer_keys(stage.layout, draft=True)}
    if drafted and target.layout.has_draft():
        _require_same_buffers(list(drafted), _buffer_keys(target.layout, draft=True))
    shared_aux(feeding[-1].layout, target.layout)


def shared_aux(source: Layout, target: Layout) -> list[str]:
    """The names of the first token's metadata buffers to copy, in wire order."""
    names = source.aux.keys() | target.aux.keys()
    if not (source.has_draft() and target.has_draft()):
        names -= {DRAFT_AUX}
    for name in sorted(names):
        what = f"the size of the first token's {name}"
        _require_equal(what, source.aux.get(name), target.aux.get(name))
    return sorted(names)


def _require_equal(what: str, prefill: object, decode: object) -> None:
    if prefill != decode:
        raise LayoutError(f"{what} differs: prefill has {prefill}, decode has {decode}")


def _require_same_buffers(offered: list[BufferKey], wanted: list[BufferKey]) -> None:
    theirs, ours = Counter(offered), Counter(wanted)
    if theirs != ours:
        name, layer = min((theirs - ours) + (ours - theirs))
        raise LayoutError(
            f"the two sides hold different buffers, first at {name} of layer {layer}: "
            f"prefill has {_summary(offered)}, decode has {_summary(wanted)}"
        )


def _shape(part: Part) -> str:
    row = " | ".join(f"{section.units} × {section.unit_bytes} B" for section in part.sections)
    return f"[{row}]" if part.repeat == 1 else f"{part.repeat} × [{row}]"


def _buffer_keys(layout: Layout, draft: bool = False) -> list[BufferKey]:
    return [
        (f"{stream.name}/{part.name}", layer)
        for stream in layout.streams
        for part, layer in stream.buffers()
        if part.draft == draft
    ]


def _summary(keys: list[BufferKey]) -> str:
    layers: dict[str, list[int]] = {}
    for name, layer in sorted(keys):
        layers.setdefault(name, []).append(layer)
    return ", ".join(
        f"{name} in {len(at)} layers ({at[0]}–{at[-1]})" for name, at in layers.items()
    )
