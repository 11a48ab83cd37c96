"""Per-layer latency and error of a PyTorch model on ExecuTorch, next to the PyTorch profiler.

Public names are imported on first use, so that opening a saved result does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from etprof import interrupts
from etprof.errors import EtprofError

if TYPE_CHECKING:
    from etprof.analysis.accuracy.tolerances import tolerances as tolerances
    from etprof.formats.folder import Artifacts as Artifacts
    from etprof.records.device import Device as Device
    from etprof.records.recipe import Recipe as Recipe
    from etprof.results.comparison import Comparison as Comparison
    from etprof.results.generation import Generation as Generation
    from etprof.results.history import history as history
    from etprof.results.pipeline import Pipeline as Pipeline
    from etprof.results.profile import Profile as Profile
    from etprof.workflows.check import check as check
    from etprof.workflows.compare import compare as compare
    from etprof.workflows.doctor import doctor as doctor
    from etprof.workflows.generation import profile_generation as profile_generation
    from etprof.workflows.inspect import inspect as inspect
    from etprof.workflows.load import load as load
    from etprof.workflows.optimize import optimize as optimize
    from etprof.workflows.optimize_generation import optimize_generation as optimize_generation
    from etprof.workflows.pipeline import profile_pipeline as profile_pipeline
    from etprof.workflows.profile import profile as profile
    from etprof.workflows.steps import generate_etdump as generate_etdump
    from etprof.workflows.steps import generate_etrecord as generate_etrecord
    from etprof.workflows.sweep import sweep as sweep
    from etprof.workflows.tune import sensitivity as sensitivity
    from etprof.workflows.tune import tune as tune

__version__ = "0.1.0"

_MODULES = {
    "Artifacts": "formats.folder",
    "Comparison": "results.comparison",
    "Device": "records.device",
    "Generation": "results.generation",
    "Pipeline": "results.pipeline",
    "Profile": "results.profile",
    "Recipe": "records.recipe",
    "check": "workflows.check",
    "compare": "workflows.compare",
    "doctor": "workflows.doctor",
    "generate_etdump": "workflows.steps",
    "generate_etrecord": "workflows.steps",
    "history": "results.history",
    "inspect": "workflows.inspect",
    "load": "workflows.load",
    "load_ipython_extension": "magic",
    "optimize": "workflows.optimize",
    "optimize_generation": "workflows.optimize_generation",
    "profile": "workflows.profile",
    "profile_generation": "workflows.generation",
    "profile_pipeline": "workflows.pipeline",
    "sensitivity": "workflows.tune",
    "sweep": "workflows.sweep",
    "tolerances": "analysis.accuracy.tolerances",
    "tune": "workflows.tune",
}
__all__ = ["EtprofError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'etprof' has no attribute {name!r}")
    with interrupts.deferred():
        return getattr(import_module(f"etprof.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
