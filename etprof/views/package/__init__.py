"""The README.md of a package."""
