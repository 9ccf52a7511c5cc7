"""The decoding loop, on anything that runs a decoder: an engine, or the original model while it is prepared."""
