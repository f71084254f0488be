"""Sharding, offloading, donation, and the workarounds for each backend. They change no value."""
