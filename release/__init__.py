"""Builds, verifies and publishes a release: see docs/releasing.md."""
