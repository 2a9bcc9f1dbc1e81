"""Pretrained language models: their files, their packed passes, and their answers."""
