"""Wiring: each public function joins capture, analysis and results."""
