"""What every op needs of torch, written once. Private.

Small crops are bound by host time, and each function on a repeated call's path costs up to a
microsecond. So these are few and flat, and torch's private entry points are bound at import.
"""
