"""What needs torch. Importing torch imports `startup`: see oneflash/__init__.py."""

import torch  # noqa: F401  # so that no module of this package is half imported by then
