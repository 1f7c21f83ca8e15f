"""Layers that flash-attn provides beside attention."""
