"""Learners that predict, see the outcome and update, and the ledger that they keep."""
