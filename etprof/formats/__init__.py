"""Files in, records out. Nothing here evaluates or unpickles what it reads."""
