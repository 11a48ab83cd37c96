"""Views of a language model's result: speed, generated text, and prefill and decode profiles."""
