"""Testing an explanation: edit components, inside chosen heads or in the stream, and run the model."""
