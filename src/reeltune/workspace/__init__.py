"""A workspace: its files, its DVC graph and its copy of the dataset."""
