"""Turns a causal language model of transformers into a graph without weights."""
