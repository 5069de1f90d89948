"""Turns the words that follow `check` or `plan` into deployments."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.tools.deployments import recipes
from sgl_disagg_ext.tools.deployments.command import MAX_FILE_BYTES, Allowance, Command, unreadable
from sgl_disagg_ext.tools.deployments.line import MAX_WORDS, Line, read_line
from sgl_disagg_ext.tools.deployments.manifests import Manifests
from sgl_disagg_ext.tools.deployments.servers import mentions_server, servers_in, servers_in_script
from sgl_disagg_ext.tools.deployments.yaml_file import load_documents
from sgl_disagg_ext.tools.workload.textfile import read_text

# The second part names one variant of a recipe.
_FILE = re.compile(r"(-|[^=]*\.(?:ya?ml|sh|bash|sbatch|slurm))(?::([\w.\[\]-]+))?", re.DOTALL)
_COMMENTS = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_OTHER_KINDS = re.compile(r"^(\[Service\]|FROM \S)", re.MULTILINE)
_YAML_START = re.compile(r"""\s*(---|%YAML|["']?[\w-]+["']?:(\s|$)|\{\s*")""")

# The servers that are meant to pair with each other.
Deployment = list[Line]


def is_deployment_file(word: str) -> bool:
    return bool(_FILE.fullmatch(word)) and not re.search(r"\s--\w", word)


def read_deployments(words: Sequence[str], environ: Mapping[str, str]) -> list[Deployment]:
    """`words` are files, or launch lines with -- between them.

    Each variant of a recipe is a deployment of its own. All the other servers make up one.
    """
    if len(words) > 2 * MAX_WORDS:
        raise ConfigError(f"The lines have more than the limit of {2 * MAX_WORDS:,} words.")
    allowance = Allowance()
    files: list[str] = []
    commands: list[Command] = []
    try:
        for group in _groups(words):
            if _is_line(group):
                commands += servers_in(Command("", group, environ), allowance)
            else:
                files += (file for word in group for file in _files_at(word))
        found = [*_in_files(files, environ, commands, allowance), commands]
        deployments = [_lines_of(each, allowance) for each in found if each]
    except RecursionError:
        raise ConfigError("The scripts or aliases are nested too deeply.") from None
    if not deployments:
        raise ConfigError(
            f"No SGLang server is started in {', '.join(files) or 'what was given':.200}",
            fix="Give launch lines, a shell script, a Kubernetes, Dynamo or Compose manifest, or "
            "a recipe that has prefill's and decode's flags.",
        )
    return deployments


def _is_line(words: Sequence[str]) -> bool:
    others = [word for word in words if not (is_deployment_file(word) or os.path.exists(word))]
    return mentions_server(others) or any(re.search(r"(^|\s)--\w|=", word) for word in others)


def _files_at(word: str) -> list[str]:
    """A folder stands for the YAML files in it."""
    if not os.path.isdir(word):
        return [word]
    return sorted(
        str(file) for suffix in ("yaml", "yml") for file in Path(word).glob(f"*.{suffix}")
    )


def _groups(words: Sequence[str]) -> list[list[str]]:
    """A -- that a launcher takes, as in `kubectl exec pod -- sglang serve`, parts no lines."""
    groups: list[list[str]] = [[]]
    for word in words:
        if word != "--":
            groups[-1].append(word)
        elif groups[-1] and not _is_launcher(groups[-1]):
            groups.append([])
    return [group for group in groups if group]


def _is_launcher(words: Sequence[str]) -> bool:
    first = next((word for word in words if word.startswith("-") or "=" not in word), "")
    return not (first.startswith("-") or is_deployment_file(first) or mentions_server(words))


def _in_files(
    files: Sequence[str], environ: Mapping[str, str], loose: list[Command], allowance: Allowance
) -> Iterator[list[Command]]:
    """Yields each recipe's servers, and adds all others to `loose`."""
    manifests = []
    allowance.spend("files", len(files), "")
    for word in files:
        named = _FILE.fullmatch(word)
        name, wanted = named.groups() if named else (word, None)
        path = Path("/dev/stdin" if name == "-" else name)
        text = read_text(path, MAX_FILE_BYTES)
        allowance.spend("characters once expanded", len(text), str(path))
        if _OTHER_KINDS.search(text) and path.suffix not in (".yaml", ".yml", ".sh"):
            problem = "this is a systemd unit or a Dockerfile"
            raise unreadable(str(path), problem, "Give its variables and command as a launch line.")
        if path.suffix not in (".yaml", ".yml") and not _YAML_START.match(_COMMENTS.sub("", text)):
            loose += servers_in_script(text, Command(str(path), (), environ), allowance, True)
            continue
        for document in load_documents(text, path, allowance):
            found = dict(recipes.variants(document, str(path), wanted, allowance))
            if not found:
                manifests.append((path, document))
            elif len(found.get("", ())) == 1:
                loose += found[""]
            else:
                yield from _chosen(found, wanted, str(path))
    loose += Manifests(manifests, environ, allowance).servers()


def _chosen(
    variants: dict[str, list[Command]], wanted: str | None, origin: str
) -> list[list[Command]]:
    chosen = [each for name, each in variants.items() if wanted in (None, name, name.split("[")[0])]
    if not chosen:
        raise unreadable(origin, f"it has no variant {wanted}; it has {', '.join(variants):.500}")
    return chosen


def _may_be_paired(line: Line) -> bool:
    return bool(line.role or line.command.unread or "disaggregation_mode" in line.untold)


def _lines_of(commands: Sequence[Command], allowance: Allowance) -> Deployment:
    """A plain server beside a pair does not concern us."""
    lines = [read_line(command, allowance) for command in commands]
    paired = [line for line in lines if _may_be_paired(line) or not line.command.origin]
    return paired or lines
