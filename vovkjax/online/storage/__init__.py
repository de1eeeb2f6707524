"""The online learners in files."""
