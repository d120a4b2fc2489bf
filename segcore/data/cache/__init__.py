"""The local disk cache, which all workers and trials on one machine share."""
