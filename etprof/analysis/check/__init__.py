"""What `etprof.check` measures: how each figure changed from a baseline."""
