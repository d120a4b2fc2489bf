"""Run a job from the submitting process, either locally or on Ray, and handle requests to stop it."""
