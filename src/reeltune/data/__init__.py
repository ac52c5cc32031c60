"""From files on disk to samples and their frames. Imports no torch."""
