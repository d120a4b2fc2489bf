"""Experiment tracking with MLflow. No other package imports MLflow.

The run directory is the source of truth, and MLflow holds a copy that can lag behind it.

MLflow reads its environment variables when it is imported. Entry points therefore call
``store.configure_mlflow_environment()`` first, and only then import MLflow or a module that imports it at the top
level: ``model``, ``run_lookup``, ``serving`` and ``synchronizer``.
"""
