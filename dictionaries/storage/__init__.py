"""What is kept on disk: a folder of dictionaries, its manifest, and the user's cache."""
