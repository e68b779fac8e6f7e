"""Attention, experts and losses as functions of arrays, with backward passes of their own."""
