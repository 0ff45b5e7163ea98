"""A pass as a program: steps over views, recorded once and laid out in memory. No framework.

view -> recorder, with abi and long_sums -> program, with arena
"""
