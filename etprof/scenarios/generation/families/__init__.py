"""What some families of decoder need, beyond a KV cache, before they can be exported."""
