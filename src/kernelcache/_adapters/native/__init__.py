"""What adapters of native builds share: ninja.py caches modules, and nvrtc.py programs."""
