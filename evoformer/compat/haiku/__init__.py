"""Gives the layers of unmodified AlphaFold 2 and 3, which are written in Haiku, our forward.

install -> an adapter for each model -> layers, which fetches parameters and calls the ops
        -> guard, which decides as each call is traced, from the table in known.jsonl
old_gpus, for what AlphaFold 3 demands of a V100 or a T4
"""
