"""Scoring a detector on a validation file."""
