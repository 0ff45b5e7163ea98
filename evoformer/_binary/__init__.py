"""The readers of ELF, cubin and PTX, for the build, the runtime and the audit alike.

They trust nothing that they read, and raise limits.Unreadable for what is malformed. The runtime
imports elf.py, so this file imports nothing.
"""
