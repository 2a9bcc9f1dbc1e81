"""What an algorithm sees, and what passes between the clients and the server."""
