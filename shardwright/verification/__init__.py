"""Proves an artifact against its source, one layer at a time.

Nothing is imported here: torch and onnxruntime load only with the modules that need them.
"""
