"""The experiments of docs/experiments.md, one to a module."""
