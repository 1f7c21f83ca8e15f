"""The interface of flash-attn 3, served by oneflash. This is not the work of its authors."""

__version__ = "3.0.0"
