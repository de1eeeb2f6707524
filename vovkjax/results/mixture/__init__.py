"""The weighted mixture of a model's forecasts, one for each posterior draw or particle."""
