"""Operations that flash-attn provides beside attention."""
