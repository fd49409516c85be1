"""The cache folder: its files, locks and limits."""
