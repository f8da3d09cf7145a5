"""What each feature fires on and writes, and the labels that users give."""
