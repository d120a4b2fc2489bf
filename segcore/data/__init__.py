"""Prepares datasets as shards, and loads, orders and augments their samples."""
