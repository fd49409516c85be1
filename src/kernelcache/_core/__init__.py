"""Keys, encodings, the entry format, events and explanations. No I/O."""
