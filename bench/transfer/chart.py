"""The chart that docs/performance.md shows, as SVG."""

from collections.abc import Sequence
from html import escape

from bench.transfer.measure import Cell
from bench.transfer.report import MIB, ratio

CHART_TOKENS = 2048

_SERIES = (("mooncake_ext", "#0b6bcb"), ("built-in", "#d9730d"), ("one plain write", "#a0a7b0"))
_WIDTH, _LABELS, _BARS, _BAR, _GROUP, _TOP = 800, 250, 430, 12, 52, 64


def draw(cells: Sequence[Cell], setting: str) -> str:
    shown = [cell for cell in cells if cell.tokens == CHART_TOKENS] or cells
    scale = _BARS / max(t.speed for cell in shown for t in (cell.ours, cell.built_in, cell.limit))
    height = _TOP + _GROUP * len(shown)
    title = f"KV transfer in MiB/s, {shown[0].tokens:,} tokens, {setting}"
    marks = [_text(12, 22, title, 'font-size="15" font-weight="bold"')]
    for index, (name, colour) in enumerate(_SERIES):
        x = _LABELS + 140 * index
        marks += [_bar(x, 36, _BAR, colour), _text(x + 18, 46, name)]
    for row, cell in enumerate(shown):
        top = _TOP + _GROUP * row
        marks.append(_text(_LABELS - 10, top + 24, cell.series, 'text-anchor="end"'))
        for index, timing in enumerate((cell.ours, cell.built_in, cell.limit)):
            y, length = top + (_BAR + 2) * index, max(1.0, timing.speed * scale)
            gain = f" ({ratio(timing.speed / cell.built_in.speed)})" if index == 0 else ""
            marks.append(_bar(_LABELS, y, length, _SERIES[index][1]))
            marks.append(_text(_LABELS + length + 6, y + 10, f"{timing.speed / MIB:,.0f}{gain}"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'font-family="sans-serif" font-size="12" fill="#1f2328"><title>{escape(title)}</title>'
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *marks, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
