"""All that reaches into another library's internals."""
