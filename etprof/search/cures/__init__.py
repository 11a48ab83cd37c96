"""Tries the cures that findings would offer, so that only those that help are offered."""
