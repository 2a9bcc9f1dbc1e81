"""What an algorithm extends, and what it is told at start-up."""
