"""Resample-move SMC on a stream of rows whose length is unknown."""
