"""Tools for working on reeltune."""
