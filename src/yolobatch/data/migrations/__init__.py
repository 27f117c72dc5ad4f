"""Upgrading an OUT that an earlier release wrote."""
