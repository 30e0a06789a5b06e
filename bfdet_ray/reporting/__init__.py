"""The HTML report, drawings and the closing summary."""
