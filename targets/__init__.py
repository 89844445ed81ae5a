"""Target profiles and the agent's source, shipped as package data."""
