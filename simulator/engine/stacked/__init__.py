"""The engine that records a local step once for each shape, and replays it for a stack of clients."""
