"""Plain torch in place of Triton, so these import and run anywhere."""
