"""Reads and writes ExecuTorch's files and etprof's own. Nothing read is evaluated or unpickled."""
