"""Fitted Q evaluation (FQE): a policy's value from logs alone. docs/offline_evaluation.md gives the method."""
