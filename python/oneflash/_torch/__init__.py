"""All that needs torch. It is imported only once the user has imported torch."""
