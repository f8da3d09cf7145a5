"""Questions that need the model: steering, verification, studies of a head, tasks, and circuits."""
