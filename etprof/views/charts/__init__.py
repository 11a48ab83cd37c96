"""Charts as plain data, which pages draw as SVG and `plot` draws with matplotlib."""
