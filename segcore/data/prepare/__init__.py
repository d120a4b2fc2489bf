"""Converts raw sources into shards and a manifest. It runs once per data set, before training."""
