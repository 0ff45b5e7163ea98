"""The kernels of each unit in 0.1.0. Never add to this: stored modules are held to it."""


def _units(*patterns: str) -> dict[str, frozenset[str]]:
    names = [pattern.format(width) for pattern in patterns for width in (16, 32, 64, 128)]
    stems = "forward", "backward_queries", "backward_keys"
    return {name: frozenset(f"evoformer_{stem}_{name}" for stem in stems) for name in names}


_BASE = {
    "staging": frozenset({"evoformer_stage", "evoformer_gather_dbias"}),
    **_units("f16_d{}", "bf16_d{}", "f32_d{}"),
}
_SM80 = _BASE | _units("tf32_d{}", "f16_d{}_single", "bf16_d{}_single")

FIRST_RELEASE = {
    **dict.fromkeys(("generic", "sm70", "sm75"), _BASE),
    "sm80": _SM80,
    "sm90": _SM80 | _units("f16_d{}_tma", "bf16_d{}_tma"),
}
