"""Gives unmodified models' layers our forward.

install -> an adapter for each model -> fused, which calls the ops
        -> guard, which decides for each call
           -> verdict, from the table in known and from
              structure (a layer's parts) -> reach (their code) -> source
           -> watch and tracing, which see a later change
           -> probe, for unknown code under EVOFORMER_FORKS=probe
initialiser -> truncated_normal, for the same random weights sooner
            -> checkpoints -> twister, for none where a checkpoint overwrites them
alignment, for a sampler that never waits

An adapter lists Replacements, and its classes' roles in a replay. It imports nothing of its model.
"""
