"""Schedules opaque tasks, locally or on Ray."""
