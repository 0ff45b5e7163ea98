"""Gives unmodified models' layers our forward.

install -> an adapter for each model -> fused, which calls the ops
        -> guard, which decides for each call
           -> verdict, from the table in known and from
              structure (a layer's parts) -> reach (their code) -> source
           -> watch and tracing, which see a later change
           -> probe, for unknown code under EVOFORMER_FORKS=probe
initialiser -> truncated_normal, for the same random weights sooner

An adapter lists Replacements. It imports nothing of its model.
"""
