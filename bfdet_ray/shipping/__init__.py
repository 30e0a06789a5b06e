"""Using a trained model: over many photos, over HTTP, and outside this package."""
