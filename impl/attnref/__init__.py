"""A minimal reference for the Transformer of Attention Is All You Need."""
