"""Takes in a program that was lowered elsewhere."""
