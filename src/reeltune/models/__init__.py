"""Finding base models, pinning them by content and fetching their parts. Imports no torch."""
