"""Fitting a bank to a frozen backbone, and measuring it."""
