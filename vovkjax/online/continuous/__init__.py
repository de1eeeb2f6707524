"""The parts of the Aggregator: the Aggregating Algorithm over a continuous model."""
