"""What an adapter file can offer besides a model's components."""
