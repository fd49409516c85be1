"""The HTML page of `kernelcache report`."""
