"""The ways of making a BlockMask's tiles and bits."""
