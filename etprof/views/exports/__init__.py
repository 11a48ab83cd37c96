"""Files for other tools: a Perfetto trace and CSV."""
