"""Records in, tables out. Pure functions, with neither torch nor executorch."""
