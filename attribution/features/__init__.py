"""What features and neurons mean: their labels, their examples and the tokens that they promote."""
