"""The settings of a run: their schema, their parsing and their reference documentation."""
