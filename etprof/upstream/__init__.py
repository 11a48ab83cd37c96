"""Every private name of torch or ExecuTorch that etprof uses or patches."""
