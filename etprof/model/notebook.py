"""Detects a running notebook, and names its cells in stack traces."""

import re
import sys
from typing import Any

_FILE = re.compile(r'(?<=File ")[^"]+')


def shell() -> Any:
    """Return the running IPython shell or None, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def name_cells(stack_trace: str) -> str:
    """Replace each cell's generated file name in a stack trace with a name such as "In[3]"."""
    running = shell()
    if running is None:
        return stack_trace

    def name(file: re.Match[str]) -> str:
        kind_and_name = running.compile.format_code_name(file[0])
        return kind_and_name[1] if kind_and_name else file[0]

    return _FILE.sub(name, stack_trace)
