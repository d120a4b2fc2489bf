"""Trains a student on the true labels of a teacher's dataset, and on the pseudo-labels that the teacher writes."""
