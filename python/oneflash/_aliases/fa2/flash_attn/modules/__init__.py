"""Modules that flash-attn provides beside attention."""
