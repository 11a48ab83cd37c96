"""Writes the files of a package that need torch and ExecuTorch."""
