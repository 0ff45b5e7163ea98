"""Compiles csrc/ into a native directory. Private, and never imports torch.

list of GPUs -> plan -> steps -> ninja -> NVRTC -> read back -> publish; pipeline.py runs it all.
"""
