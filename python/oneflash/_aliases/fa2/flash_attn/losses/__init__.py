"""Losses that flash-attn provides beside attention."""
