"""What etprof needs of the notebook that it runs in, if it runs in one."""

import re
import sys
from typing import Any

_FILE = re.compile(r'(?<=File ")[^"]+')


def shell() -> Any:
    """The running IPython, or None. Outside one, IPython is not even imported."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def name_cells(stack_trace: str) -> str:
    """With "In[3]" in place of the made-up file name of a cell."""
    running = shell()
    if running is None:
        return stack_trace

    def name(file: re.Match[str]) -> str:
        kind_and_name = running.compile.format_code_name(file[0])
        return kind_and_name[1] if kind_and_name else file[0]

    return _FILE.sub(name, stack_trace)
