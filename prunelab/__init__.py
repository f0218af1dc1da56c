"""Pruning experiments on PyTorch Lightning. __init__.pyi lists the public names, and each loads on first use."""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
