"""The checks of `kernelcache doctor`."""
