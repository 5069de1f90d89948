"""Whether a decode rank can be fed by a prefill server. Every refusal shows both values."""

from collections.abc import Sequence

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.geometry import Layout, Part, Shard, Stream

DRAFT_AUX = "output_hidden_states"


def check_pair(source: Layout, target: Layout) -> None:
    """Compare what both hold. A pipeline stage need not hold everything."""
    for fact in sorted(source.model.keys() | target.model.keys()):
        _require_equal(f"the model's {fact}", source.model.get(fact), target.model.get(fact))
    for wanted in target.streams:
        offered = source.stream(wanted.name)
        if offered is None:
            continue
        parts = {part.name: part for part in offered.parts}
        pairs = [
            (f"{wanted.name}/{part.name}", parts[part.name], part)
            for part in wanted.parts
            if part.name in parts
        ]
        for what, theirs, ours in pairs:
            _require_equal(f"the dtype of {what}", theirs.dtype, ours.dtype)
            _require_equal(f"the byte order within a page of {what}", theirs.order, ours.order)
        if offered.row_tokens != wanted.row_tokens:
            raise LayoutError(
                f"the contents of {wanted.name} depend on the page size: prefill has "
                f"{source.page_size}, decode has {target.page_size}; give both one --page-size"
            )
        for what, theirs, ours in pairs:
            if (theirs.opaque or ours.opaque) and source.tp_size != target.tp_size:
                raise LayoutError(
                    f"{what} can only be copied whole, at equal TP: prefill has TP "
                    f"{source.tp_size}, decode has TP {target.tp_size}"
                )
            _require_equal(f"the shape of {what}", _shape(theirs), _shape(ours))


def check_sources(stages: Sequence[Shard], target: Shard) -> None:
    """Check a decode rank against one rank of each prefill stage, in stage order."""
    if target.position.pp_size not in (1, len(stages)):
        raise LayoutError(
            f"decode needs no pipeline or the same as prefill: prefill has PP {len(stages)}, "
            f"decode has PP {target.position.pp_size}"
        )
    feeding = stages if target.position.pp_size == 1 else [stages[target.position.pp_rank]]
    for stage in feeding:
        check_pair(stage.layout, target.layout)
    offered = sorted(key for stage in feeding for key in _buffer_keys(stage.layout))
    wanted = sorted(_buffer_keys(target.layout))
    if offered != wanted:
        raise LayoutError(
            f"the two sides hold different buffers: prefill has {_summary(offered)}, "
            f"decode has {_summary(wanted)}"
        )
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


def _shape(part: Part) -> str:
    row = " | ".join(f"{section.units} × {section.unit_bytes} B" for section in part.sections)
    return f"[{row}]" if part.repeat == 1 else f"{part.repeat} × [{row}]"


def _buffer_keys(layout: Layout) -> list[tuple[str, int]]:
    def keys(stream: Stream) -> list[tuple[str, int]]:
        return [(f"{stream.name}/{p.name}", layer) for p, layer in stream.buffers() if not p.draft]

    return [key for stream in layout.streams for key in keys(stream)]


def _summary(keys: list[tuple[str, int]]) -> str:
    layers: dict[str, list[int]] = {}
    for name, layer in keys:
        layers.setdefault(name, []).append(layer)
    return ", ".join(
        f"{name} in {len(at)} layers ({at[0]}–{at[-1]})" for name, at in layers.items()
    )
