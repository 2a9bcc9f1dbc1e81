"""What changes the clients' updates: attacks, privacy, compression, the rules that combine them, and the server."""
