"""Names the format of a file that was given in place of another, and says what to do."""

import codecs
import csv
import re
from collections.abc import Collection

# How each format begins. No command reads any of them.
_SIGNATURES = {
    "compressed; unpack it": rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a ZIP archive or an office document; unpack or export it": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a Parquet or Arrow file; export it as JSONL": rb"PAR1\x15|ARROW1|\xff{4}",
    "a PDF; export it as text": rb"%PDF-",
    "a Git LFS pointer; fetch the file with `git lfs pull`": rb"version https://git-lfs\.",
    "a git-annex pointer; fetch the file with `git annex get`": rb"[\w./-]*/annex/objects/",
    "RTF; save it as plain text": rb"\{\\rtf",
    "an HTML page; download the raw file": rb"(?is)(<!--.*?-->\s*)?<(!doctype html|html)\b",
}
_SUFFIXES = {
    "a table": (".csv", ".tsv", ".tab", ".psv"),
    "YAML": (".yaml", ".yml"),
    "a settings file": (".toml", ".ini", ".cfg"),
    "XML or other markup": (".html", ".htm", ".xml", ".md", ".markdown", ".rst", ".tex"),
    "a program": (".py", ".sh", ".js", ".sql"),
}
_SAMPLE_LINES = 100
_COLUMN_NAME = re.compile(r"([^\W\d][\w .:()-]{0,30})?")
_QUOTED_CELL = re.compile(r'^"((?:[^"]|"")*)"$', re.MULTILINE)
_YAML_KEY = re.compile(r"([A-Za-z_][\w.-]*):(?:\s|$)")


def foreign_kind(start: bytes) -> str | None:
    start = start[:4096].removeprefix(codecs.BOM_UTF8).lstrip()
    return next((kind for kind, mark in _SIGNATURES.items() if re.match(mark, start)), None)


def structured_kind(suffix: str, start: str, fields: Collection[str]) -> str | None:
    """What a file is, if its lines are not free text. `fields` may be its columns or keys."""
    if kind := next((kind for kind, known in _SUFFIXES.items() if suffix in known), None):
        return kind
    lines = [line.rstrip() for line in start.split("\n") if line.strip()][:_SAMPLE_LINES]
    lines = [line for line in lines if not line.startswith(("#", "//"))]
    if not lines:
        return None
    if _is_table(lines, fields):
        return "a table"
    if _is_yaml(lines, fields):
        return "YAML"
    if lines[0] in ("[", "{") or _most(lines, r"""\s*(\[?\{\s*["']|\[')"""):
        return "records that are not valid JSON"
    if _most(lines, r"\[\[?[\w.]+\]\]?$|[\w.-]+ ?= ?([\"'\[]|[\w.]+$)|\s+\".*\",?$|\]$"):
        return "a settings file"
    if _is_markup(lines):
        return "XML or other markup"
    return None


def _most(lines: list[str], pattern: str) -> bool:
    return 2 * sum(bool(re.match(pattern, line)) for line in lines) > len(lines)


def _is_markup(lines: list[str]) -> bool:
    opening = re.match(r"<(\w+)\b[^>]*>", lines[0])
    if opening and len(lines) > 1 and lines[-1] == f"</{opening[1]}>":
        return True
    is_declared = lines[0].lower().startswith(("<?xml", "<!doctype", "<html", "<head", "<body"))
    return is_declared or _most(lines, r"\s*<(p|div|li|tr|td|table|ul|meta|prompt|row|item)\b.*>$")


def _is_table(lines: list[str], fields: Collection[str]) -> bool:
    if lines[0].strip('"').lower() in fields or _most(lines, r"\s*\S[^\t]*\t|\|.*\|$"):
        return True
    # A spreadsheet quotes each cell that holds a quote or a newline, and may do so for a comma.
    text = "\n".join(lines)
    if cells := _QUOTED_CELL.findall(text):
        has_bare_comma = "," in _QUOTED_CELL.sub("", text)
        if any(
            '""' in cell or "\n" in cell or ("," in cell and not has_bare_comma) for cell in cells
        ):
            return True
    for delimiter in ",;|\t":
        rows = list(csv.reader(lines, delimiter=delimiter))
        for row in rows[:10]:
            names = [cell.strip().lower() for cell in row]
            if len(row) > 1 and {*names} & {*fields} and all(" " not in name for name in names):
                return True
        if len(rows) > 1 and len(rows[0]) > 1 and len({len(row) for row in rows}) == 1:
            has_header = all(_COLUMN_NAME.fullmatch(cell) for cell in rows[0])
            columns = zip(*rows, strict=True)
            if has_header or any(all(cell.isdigit() for cell in cells) for cells in columns):
                return True
    return False


def _is_yaml(lines: list[str], fields: Collection[str]) -> bool:
    if re.match(r"---(\s|$)|%YAML", lines[0]):
        return True
    outer = [line for line in lines if not line[0].isspace()]
    keys = [found[1] for line in outer if (found := _YAML_KEY.match(line))]
    items = [line for line in outer if re.match(r"-(--)?(\s|$)", line)]
    if len(keys) + len(items) < len(outer):
        return False
    if items or len(outer) < len(lines):
        return True
    # Prompts may all start with a label, such as "Question:" or "summarize:".
    is_mapping = len(set(keys)) == len(keys) and all(key.islower() for key in keys)
    return is_mapping and (len(keys) > 2 or any(key in fields for key in keys))
