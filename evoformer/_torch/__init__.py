"""Serves any op to torch. Only `functions` and `plain` know of particular ones. Private.

functions -> dispatch -> eager, traced or sharded -> programs -> the launcher, or else plain

Small crops are bound by host time, and each function on a repeated call's path costs up to a
microsecond. So these are few and flat, and torch's private entry points are bound at import.
"""
