"""What is timed in a process of its own. The rows name these in text, so that they import no model themselves."""
