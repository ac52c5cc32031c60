"""Encoded tensors, kept by what determines them in a folder that no DVC command touches."""
