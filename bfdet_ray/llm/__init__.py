"""The LLM service on Ray Serve, its engine, and the client with its cache."""
