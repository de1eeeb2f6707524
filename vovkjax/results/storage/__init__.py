"""Files that hold results: the container, the problem that was solved, and a posterior."""
