"""Build the models of Hugging Face's `transformers` small. Importing this does not import that library."""
