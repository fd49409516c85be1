"""The inputs of a graph that torch's own key misses.

We cannot add them to torch's key, or a Mega-Cache that was made without us would miss. Those of
the process go into our key, and those that only the compile reveals go into the manifest.
"""
