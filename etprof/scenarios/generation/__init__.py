"""Language models: prefill, then decode on the cache that it filled."""
