"""Generation with an encoder-decoder, such as Whisper or T5: the encoder, prefill and decode."""
