"""Charts as plain data. HTML pages draw them as SVG, and `plot` draws them with matplotlib."""
