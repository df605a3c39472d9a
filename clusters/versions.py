"""Prints this environment's Python and packages, as constraints for a node's installation."""

import platform
from importlib import metadata

if __name__ == "__main__":
    print(f"# Python {platform.python_version()}")
    for name in sorted({each.name for each in metadata.distributions()} - {"fsray"}):
        release = metadata.version(name).partition("+")[0]  # a laptop's +cpu build is not a node's
        print(f"{name}=={release}")
