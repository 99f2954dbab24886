"""Locally connected layers, and the networks made of them."""
