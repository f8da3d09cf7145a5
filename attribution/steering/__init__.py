"""Testing an explanation: scale components, inside chosen heads or in the stream, and run the model."""
