"""Plain data that all other packages share: keys, reasons, entries and events."""
