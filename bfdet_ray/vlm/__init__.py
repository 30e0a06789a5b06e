"""CLIP for regions and text."""
