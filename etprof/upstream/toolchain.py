"""The installed versions of torch and executorch, checked without importing either."""

import ctypes
import platform
import sys
from contextlib import suppress
from importlib import metadata, util

from etprof.errors import EtprofError

# The torch that each executorch needs. 1.5 does not declare it, so pip accepts a wrong one.
TORCH_FOR = {"1.5": "2.14", "1.6": "2.15"}
INSTALL = 'pip install "executorch==1.6.*" "torch==2.15.*"'
_RUNTIME_LIBRARY = "executorch.extension.pybindings._C"


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_need(packages: str) -> str:
    """Say that Arm's or Apple's tools are needed. They have no wheels for the newest Python."""
    if sys.version_info >= (3, 14):
        return f"needs {packages}, on Python 3.13 or older"
    return f"needs {packages}"


def check_system() -> None:
    if platform.system() == "Windows":
        raise EtprofError(
            "Checking the system",
            "etprof cannot build or run a program on Windows, where executorch has no event tracer",
            "WSL, Linux or macOS. On Windows, load, inspect, check and every report work",
        )


def check_pair() -> str:
    """Describe the installed executorch and torch. Raise an error if they do not work together."""
    check_system()
    checking, executorch, torch = "Checking the install", version("executorch"), version("torch")
    if not executorch or not torch:
        missing = "torch" if executorch else "executorch"
        raise EtprofError(checking, f"{missing} is not installed", INSTALL)
    needed = TORCH_FOR.get(_series(executorch))
    if needed is None:
        known = " and ".join(TORCH_FOR)
        cause = f"executorch {executorch} is installed, and etprof works with {known}"
        raise EtprofError(checking, cause, INSTALL)
    if needed != _series(torch):
        cause = f"executorch {executorch} needs torch {needed}, and torch {torch} is installed"
        raise EtprofError(checking, cause, f'pip install "torch=={needed}.*"')
    return f"executorch {executorch} with torch {torch}"


def _series(release: str) -> str:
    return ".".join(release.split(".")[:2])


def load_runtime_library() -> None:
    """Load the runtime's shared library before anything can import the quantized kernels.

    If `executorch.kernels.quantized` comes first, XNNPACK picks slower kernels for the rest of the
    process. etprof's workers are not affected, but the user's own runs of a .pte would be. Lowering
    imports those kernels, and so does Arm's quantizer. The library is only loaded and not imported,
    because importing it reads settings that the user may still want to change.
    """
    with suppress(ImportError, OSError):  # a program can be lowered where none can run
        spec = util.find_spec(_RUNTIME_LIBRARY)
        if spec and spec.origin:
            ctypes.CDLL(spec.origin)
