"""The user's model: its inputs, its state and its export."""
