"""`etprof.compare` for one program at several thread counts or input sizes."""
