"""Stored turns for the detector, the views and `export`."""
