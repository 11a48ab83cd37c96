"""Which of a program's methods are called, with what inputs, and in which order."""
