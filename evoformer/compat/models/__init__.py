"""Gives unmodified models' layers our forward.

install -> an adapter for each model -> fused, which calls the ops
        -> guard, which decides for each call -> structure and probe

An adapter lists Replacements. It imports nothing of its model.
"""
