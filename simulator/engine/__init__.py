"""Packs, the trainers and the exchange between ranks."""
