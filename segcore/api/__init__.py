"""The public functions, one module each. ``segcore`` exports them, and the packages below implement them."""
