"""Utilities that flash-attn provides beside attention."""
