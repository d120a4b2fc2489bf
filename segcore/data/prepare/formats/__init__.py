"""One reader for each data set layout or annotation format."""
