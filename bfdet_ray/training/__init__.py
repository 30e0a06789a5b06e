"""The one training loop, on Ray Train."""
