"""Inputs for a model that is inspected before it has seen a batch."""
