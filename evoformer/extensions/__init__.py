"""Builds another project's wheel for every GPU in a list. Private, and never imports torch.

source -> builder (pip, with our nvcc in front of the site's) -> merge -> the audit

pipeline decides between one build for the list and one for each GPU.
"""
