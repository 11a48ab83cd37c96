"""Wiring: each public function joins the floors below it."""
