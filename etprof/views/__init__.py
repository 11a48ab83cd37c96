"""Turns a result's tables into plots, widgets, HTML reports, terminal text and trace files."""
