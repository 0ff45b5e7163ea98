"""Names of GPU products and architectures. The patterns match lower-case text."""

# torch's meanings, so that one TORCH_CUDA_ARCH_LIST serves torch's extensions and this package.
ARCHITECTURES = {
    "fermi": "2.0",
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "lovelace": "8.9+ptx",
    "ada lovelace": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
    "blackwell+tegra": "11.0",
}

# A "~" stands for an optional space, hyphen or underscore.
PRODUCTS = {
    "3.5": r"k20[xcm]{0,2}|k40[cms]?",
    "3.7": r"k80",
    "5.0": r"m10|gtx~750",
    "5.2": r"m4|m6|m40|m60|m[2456]000|gtx~9[5-8]0|gtx~titan~x",
    "5.3": r"jetson~(?:nano|tx1)",
    "6.0": r"g?p100l?",
    "6.1": r"p4|p6|p40|p[12456]000|p2200|(?:gtx~)?10[5-8]0|titan~xp|titan~x~pascal",
    "6.2": r"jetson~tx2",
    "7.0": r"g?v100[slx]?|titan~v",
    "7.2": r"(?:jetson~)?(?:agx~)?xavier",
    "7.5": r"t4g?|t[46]00|t1000|(?:gtx~)?16[356]0|(?:rtx~)?20[678]0|titan~rtx"
    r"|quadro~rtx~[3456]000|rtx~8000",
    "8.0": r"a100[xlf]?|a800|a30x?",
    "8.6": r"a2|a10[gm]?|a16|a40|(?:rtx~)?a(?:400|[1-6]000|[45]500)|(?:rtx~)?30[5-9]0",
    "8.7": r"(?:jetson~)?(?:agx~)?orin(?:~nano|~nx)?",
    "8.9": r"l2|l4|l20|l40[sg]?|(?:rtx~)?40[5-9]0|(?:rtx~)?[1-6]\d\d0(?:~sff)?~ada",
    "9.0": r"h100l?|h200|h800|h20|gh200|grace~hopper",
    "10.0": r"b100|g?b200",
    "10.3": r"g?b300",
    "11.0": r"(?:jetson~)?(?:agx~)?thor",
    "12.0": r"(?:rtx~)?50[5-9]0|(?:rtx~)?pro~[1-6][05]00(?:~blackwell)?",
    "12.1": r"gb10|dgx~spark",
}

# Names that several generations share, and what each could mean.
AMBIGUOUS = {
    r"rtx~[2-6][05]00": "a Quadro RTX (7.5), an RTX A (8.6), an RTX Ada (8.9) or an RTX PRO (12.0)",
    r"titan~x": "the Maxwell card (5.2) or the Pascal card (6.1)",
}

# Words before and after a product's name that do not change its compute capability.
BRANDS = r"nvidia|tesla|geforce|quadro|grid|hgx|dgx"
VARIANTS = (
    r"\d+~gi?b|\d+g|hbm\d?e?|sxm\d?|pcie|nvl\d*|nvlink|dgxs|fhhl|ls|ac|3e|ti|super|d|sff|mig"
    r"|(?:\dc\.)?\dg\.\d+gb(?:\+me)?|\d+[cq]|generation|laptop|gpu|server|workstation|edition"
    r"|max-q|with|design|(?<=[_-])\d{1,3}"  # the last is a site's word for the memory: a100_80
)

# GPUs that are not NVIDIA's. No CUDA code runs on them, so they are left out of a verdict.
OTHER_MAKERS = r"amd|intel|habana"
OTHER_MAKERS_PRODUCTS = (
    r"(?:amd)?(?:instinct)?mi\d{2,3}[ax]?|instinct|radeon\w*|gfx\d{2,4}[a-f]?"
    r"|pvc|ponte.?vecchio|max.?1[15][05]0|gaudi\d?"
)

# Sizes in GB that are also the number of a compute capability, as in "h100 80".
SIZES_LIKE_CAPABILITIES = {80: r"[ah][18]00", 120: r"gh200"}
