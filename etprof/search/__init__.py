"""The recipe search: proposes recipes, simulates them, and confirms them on the runtime."""
