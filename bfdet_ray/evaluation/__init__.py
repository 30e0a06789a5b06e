"""Detections on a validation set, and their scores."""
