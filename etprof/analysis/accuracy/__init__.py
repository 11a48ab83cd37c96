"""How far a program's tensors are from the float model's."""
