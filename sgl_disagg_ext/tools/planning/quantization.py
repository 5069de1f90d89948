"""How a checkpoint says that its weights and its KV cache are quantized."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.module_lists import Modules, members, read_modules
from sgl_disagg_ext.tools.planning.tensors import Tensor


class Format(NamedTuple):
    name: str
    # With the scales beside the values. None for a format that plan does not know.
    weight_bytes: float | None


_FP8, _INT8 = Format("FP8", 1), Format("INT8", 1)
_MXFP8 = Format("MXFP8", 1 + 1 / 32)
_MXFP4 = Format("MXFP4", 1 / 2 + 1 / 32)
_NVFP4 = Format("NVFP4", 1 / 2 + 1 / 16)
# By ModelOpt's quant_algo, or by a quant_method or a value of --quantization, in lower case.
_FORMATS = {
    **dict.fromkeys(("fp8", "fp8_pb_wo", "fp8_per_channel_per_token", "fbgemm_fp8"), _FP8),
    **dict.fromkeys(("modelopt_fp8", "w8a8_fp8"), _FP8),
    **dict.fromkeys(("w8a8_int8", "blockwise_int8"), _INT8),
    **dict.fromkeys(("nvfp4", "nvfp4_awq", "w4a16_nvfp4", "modelopt_fp4", "nvfp4_online"), _NVFP4),
    "mxfp8": _MXFP8,
    "mxfp4": _MXFP4,
    "w4a8_awq": Format("INT4", 1 / 2 + 2 / 128),
}

_SPARED = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_MAX_RULES = 256


class Rule(NamedTuple):
    format: Format
    # Without a list it covers every linear layer.
    named: Modules | None = None
    spared: Modules | None = None
    only_experts: bool = False

    def covers(self, tensor: Tensor, listed: Mapping[Modules, set[str]]) -> bool:
        if (self.only_experts and tensor.split != "experts") or not tensor.is_packable:
            return False
        if self.spared and not listed[self.spared].isdisjoint(tensor.names):
            return False
        if self.named is None:
            return tensor.split != "lm_head"
        return not listed[self.named].isdisjoint(tensor.names)


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The first rule that covers a tensor gives its format."""

    rules: tuple[Rule, ...] = ()
    stated_in: Config | None = None
    # Whether SGLang's --kv-cache-dtype auto means FP8 for this checkpoint.
    fp8_kv: bool = False
    # Whether hf_quant_config.json asks for an FP8 cache that SGLang will overlook.
    overlooked_fp8_kv: bool = False
    lists_modules: bool = False

    def formats_of(self, tensors: Sequence[Tensor]) -> list[Format | None]:
        lists = {each: None for rule in self.rules for each in (rule.named, rule.spared) if each}
        names = [name for tensor in tensors for name in tensor.names]
        listed = members(list(lists), names, self.stated_in) if self.stated_in else {}
        return [
            next((rule.format for rule in self.rules if rule.covers(tensor, listed)), None)
            for tensor in tensors
        ]

    def with_flag(self, flag: str | None, has_experts: bool) -> "Quantization":
        """SGLang's --quantization packs plain weights as they load, and FP8 ones further to FP4."""
        if flag is None:
            return self
        wanted = _named(flag)
        is_fp8 = {rule.format for rule in self.rules} == {_FP8}
        if self.rules and not (is_fp8 and wanted == _NVFP4):
            return self
        rule = Rule(wanted, only_experts=has_experts and wanted in (_NVFP4, _MXFP4))
        return replace(self, rules=(rule, *self.rules))


def read_quantization(config: Config, quant_file: Config | None = None) -> Quantization:
    """`config` is the language model's. It prevails over `quant_file`, hf_quant_config.json."""
    name = next(filter(config.has, ("quantization_config", "compression_config")), None)
    in_file = quant_file and _unwrapped(quant_file)
    stated = _unwrapped(config.section(name)) if name else in_file
    if stated is None or not stated.values:
        return Quantization()
    says_kv = stated.values.keys() & {"kv_cache_quant_algo", "kv_cache_scheme"}
    if _method(stated) == "mixed_precision" and not (stated.has("quantized_layers") and says_kv):
        stated = in_file or stated
    fp8_kv, rules = _has_fp8_kv(stated), tuple(islice(_rules(stated, config), _MAX_RULES + 1))
    if len(rules) > _MAX_RULES:
        raise stated.error(f"it has more than the limit of {_MAX_RULES} groups or algorithms")
    return Quantization(
        rules=rules,
        stated_in=stated,
        fp8_kv=fp8_kv,
        overlooked_fp8_kv=in_file is not None and _has_fp8_kv(in_file) and not fp8_kv,
        lists_modules=bool(stated.values.keys() & {*_SPARED, "quantized_layers"}),
    )


def _unwrapped(stated: Config) -> Config:
    for _ in range(2):
        stated = stated.section("quantization") if stated.has("quantization") else stated
    return stated


def _method(stated: Config) -> str:
    """ModelOpt's quant_algo says more than its quant_method."""
    method = (stated.word("quant_method") or "modelopt").lower()
    return (stated.word("quant_algo") or method).lower() if "modelopt" in method else method


def _named(name: str) -> Format:
    return _FORMATS.get(name.lower(), Format(name, None))


def _rules(stated: Config, config: Config) -> Iterator[Rule]:
    method = _method(stated)
    spared = read_modules(name for key in _SPARED for name in stated.names(key))
    layers, by_algorithm = stated.section("quantized_layers"), defaultdict(list)
    for name in layers.values:
        by_algorithm[layers.section(name).word("quant_algo") or "?"].append(name)
    for algorithm, names in by_algorithm.items():
        yield Rule(_named(algorithm), read_modules(names))
    if method == "mixed_precision" and by_algorithm:
        return
    experts = stated.word("routed_experts_quant_method", "store_dtype") or config.word(
        "expert_dtype"
    )
    if experts in ("fp4", "mxfp4"):
        yield Rule(_MXFP4, only_experts=True)
    if method in _FORMATS:
        # Beside a list of layers in another format, the spared names are only spared that one.
        kept = None if by_algorithm else spared
        yield Rule(_FORMATS[method], spared=kept, only_experts=method == "mxfp4")
    elif groups := stated.section("config_groups").values:
        for group in map(stated.section("config_groups").section, groups):
            targets = group.names("targets")
            named = None if "Linear" in targets or not targets else read_modules(targets)
            yield Rule(_by_width(group.section("weights"), method), named, spared)
    else:
        yield Rule(_by_width(stated, method), spared=spared)


def _by_width(scheme: Config, method: str) -> Format:
    """Integers have a 16-bit scale for each group, and small floats an 8-bit one."""
    bits = scheme.number("num_bits", "bits", "w_bit", default=0, most=32)
    if not bits:
        return Format(method, None)
    # A group size of -1 is one scale for each channel.
    grouped = scheme.values.get("group_size") != -1
    group = scheme.number("group_size", "q_group_size", default=0) if grouped else 0
    if scheme.word("type") == "float":
        size = bits / 8 + (1 / group if group else 0)
        return next((f for f in _FORMATS.values() if f[1] == size), Format(f"FP{bits}", size))
    return Format(f"INT{bits}", bits / 8 + (2 / group if group else 0))


def _has_fp8_kv(stated: Config) -> bool:
    method, scheme = _method(stated), stated.values.get("kv_cache_scheme")
    if isinstance(scheme, dict) and stated.word("quant_method") != "fp8":
        is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        if not method.startswith("compressed"):
            return is_fp8
        has_one_scale = scheme.get("strategy") == "tensor" and not scheme.get("dynamic")
        return is_fp8 and has_one_scale and bool(scheme.get("symmetric", True))
    # Only SGLang's reader of FP4 checkpoints takes a scheme that is a word.
    is_word = isinstance(scheme, str) and "fp4" in method
    word = stated.word("kv_cache_scheme" if is_word else "kv_cache_quant_algo") or ""
    return word.strip().upper() == "FP8"
