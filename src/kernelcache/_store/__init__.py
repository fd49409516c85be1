"""The places that hold entries. They know addresses and bytes, and nothing of kernels."""
