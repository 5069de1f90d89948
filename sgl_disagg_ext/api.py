"""The supported Python API, which docs/api.md describes. It needs no torch, SGLang or Mooncake."""

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.errors import BootstrapError, ConfigError, DisaggError, LayoutError, Unavailable
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.loadtest.results import read_run
from sgl_disagg_ext.tools.loadtest.summary import summarize
from sgl_disagg_ext.tools.planning.planner import DeploymentPlan, plan_deployment
from sgl_disagg_ext.tools.planning.source import find_model
from sgl_disagg_ext.tools.planning.wishes import Server, Wishes
from sgl_disagg_ext.tools.verify.answers import read_answers

__all__ = [
    "BootstrapClient",
    "BootstrapError",
    "BootstrapServer",
    "ConfigError",
    "DeploymentPlan",
    "DisaggError",
    "LayoutError",
    "RankRecord",
    "Server",
    "Settings",
    "Topology",
    "Unavailable",
    "Wishes",
    "find_model",
    "plan_deployment",
    "read_answers",
    "read_run",
    "summarize",
]
