"""Sends one request to one target, within its limits. It knows no row, journal or engine.

Client.send -> batching -> attempts (health, refusals) -> protocol -> exchange (pacing, budget) -> transport
"""
