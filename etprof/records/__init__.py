"""Plain frozen dataclasses, which every part of etprof shares.

A saved profile is a `Measurement` written field for field. So a new field needs a default, and
renaming or removing one needs a new format version with a migration in `formats/saved.py`.
"""
