"""Regret bounds, risk bounds and lower bounds, as plain functions of numbers."""
