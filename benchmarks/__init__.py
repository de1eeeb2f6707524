import os

# By default the first process takes three quarters of a GPU's memory, and these start others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
