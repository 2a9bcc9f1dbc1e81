"""Tasks: a loss and the scores that go with it."""
