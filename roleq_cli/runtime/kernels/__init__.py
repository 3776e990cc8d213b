"""The CPU kernels that multiply straight from packed trits, and the decoder step around them."""
