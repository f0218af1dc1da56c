"""The stages, one to a file, and the runner that takes a model through a list of them."""
