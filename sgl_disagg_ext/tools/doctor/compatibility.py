"""Compares the flags of a prefill and a decode server. No I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.compatibility import check_pair
from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.protocol.topology import Topology
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, warned
from sgl_disagg_ext.tools.doctor.servers import Launched

_SPELLINGS = {"bf16": "bfloat16", "half": "float16", "float": "float32", None: "auto"}

# A difference, its fix, and whether it is sure to stop every transfer.
Difference = tuple[str, str, bool]


def check_compatibility(
    name: str, prefill: Launched, decode: Launched, topology: Topology | None
) -> Check:
    found = list(_differences(prefill, decode, topology))
    if not found:
        sizes = f"attention TP {prefill.attention_tp} → {decode.attention_tp}"
        return passed(name, f"flags agree; {sizes}")
    details, fixes, certain = zip(*found, strict=True)
    outcome = failed if any(certain) else warned
    return outcome(name, "; ".join(details), " ".join(dict.fromkeys(fixes)))


def _differences(
    prefill: Launched, decode: Launched, topology: Topology | None
) -> Iterator[Difference]:
    def differs(what: str, theirs: object, ours: object) -> str:
        return f"{what} differs: prefill has {theirs}, decode has {ours}"

    for what, field in (("the model path", "model_path"), ("SGLang's version", "version")):
        if (theirs := getattr(prefill, field)) != (ours := getattr(decode, field)):
            yield differs(what, theirs, ours), "Make sure that both run the same thing.", False
    for field in ("dtype", "kv_cache_dtype", "mamba_ssm_dtype"):
        theirs, ours = (getattr(side, field) for side in (prefill, decode))
        theirs, ours = _SPELLINGS.get(theirs, theirs), _SPELLINGS.get(ours, ours)
        if theirs != ours:
            flag = f"--{field.replace('_', '-')}"
            # "auto" may resolve to the other's value, and a flag need not reach any cache.
            certain = "auto" not in (theirs, ours) and _reaches_a_cache(field, prefill, topology)
            yield differs(flag, theirs, ours), f"Give both servers the same {flag}.", certain
    if prefill.disable_hybrid_swa_memory != decode.disable_hybrid_swa_memory:
        flag = "--disable-hybrid-swa-memory"
        values = prefill.disable_hybrid_swa_memory, decode.disable_hybrid_swa_memory
        yield differs(flag, *values), f"Give both servers {flag}.", False
    if decode.pp_size not in (1, prefill.pp_size):
        fix = "Give decode no --pp-size, or the same as prefill."
        yield differs("--pp-size", prefill.pp_size, decode.pp_size), fix, True
    for layout in topology.layouts if topology else ():
        try:
            check_pair(layout, _as_on(decode, layout))
        except LayoutError as error:
            yield str(error), "Restart one server with the other's value.", True
            break


def _reaches_a_cache(field: str, prefill: Launched, topology: Topology | None) -> bool:
    if field == "mamba_ssm_dtype":
        return topology is not None and any(layout.stream("mamba") for layout in topology.layouts)
    return field == "kv_cache_dtype" or prefill.kv_cache_dtype in (None, "auto")


def _as_on(decode: Launched, layout: Layout) -> Layout:
    """Decode publishes no layout, so this is prefill's at decode's TP and page size."""
    page_size = decode.page_size or layout.page_size
    streams = tuple(
        replace(stream, row_tokens=page_size) if stream.row_tokens > 1 else stream
        for stream in layout.streams
    )
    return replace(layout, tp_size=decode.attention_tp, page_size=page_size, streams=streams)
