"""Loads torch, and stops the import before compiled code meets a torch that it does not fit."""

import torch

from ._torch_version import __version__ as built_for

if str(torch.__version__) != built_for:
    raise ImportError(
        f"ampengine was built for torch {built_for}, but torch {torch.__version__} is installed. "
        "Rebuild it: pip install --force-reinstall --no-deps --no-cache-dir, with its git URL or "
        "source folder."
    )
