"""The parts of a local step that the trainers share."""
