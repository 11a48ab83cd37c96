"""The jobs of `etprof.sweep`."""
