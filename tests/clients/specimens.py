"""Small layers of any version of a model, in every arrangement that the model builds them in."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

from torch import nn

SINGLE, PAIR = 32, 16
HEAD = 32  # the least that a diffusion transformer's may be


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Last on the meta path: what models import beside their layers, and we need not install."""

    NAMES = (
        *("attn_core_inplace_cuda", "fast_layer_norm_cuda_v2", "fastfold_layer_norm_cuda"),
        *("openmm", "simtk", "pdbfixer", "attr", "attrs", "brotli", "msgpack_numpy", "zstd"),
        *("cloudpathlib", "pygtrie", "tenacity", "dna_features_viewer", "torchvision"),
    )

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.NAMES and self._is_asked_by_a_model():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=name)

        module.__getattr__ = anything

    @staticmethod
    def _is_asked_by_a_model():
        frame = sys._getframe(2)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        return frame.f_globals["__name__"].startswith(("openfold.", "protenix.", "esm."))


def find(*names):
    """The first of these classes that this version has, or None."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        try:
            return getattr(importlib.import_module(module), attribute)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    return None


def boltz(package="boltz"):
    layers, widths = f"{package}.model.layers", {"pairwise_head_width": 8, "pairwise_num_heads": 2}
    if block := find(f"{layers}.pairformer.PairformerLayer"):
        version = {"v2": True} if "v2" in block.__init__.__code__.co_varnames else {}
        yield block(SINGLE, PAIR, 4, **widths, **version)
        yield find(f"{layers}.pairformer.PairformerNoSeqLayer")(PAIR, **widths)
    else:
        yield find("boltz.model.modules.trunk.PairformerLayer")(SINGLE, PAIR, 4, **widths)
    if attention := find(f"{layers}.attentionv2.AttentionPairBias"):
        yield attention(SINGLE, None, 4, compute_pair_bias=False)
    yield find(f"{layers}.outer_product_mean.OuterProductMean")(SINGLE, 8, PAIR)
    modules, parts = (
        f"{package}.model.modules",
        ("atom_encoder", "token_transformer", "atom_decoder"),
    )
    sizes = {f"{part}_{what}": 2 for part in parts for what in ("depth", "heads")}
    sizes |= {"atoms_per_window_keys": 64, "conditioning_transition_layers": 1}
    if conditioning := find(f"{modules}.diffusion_conditioning.DiffusionConditioning"):
        yield (whole := conditioning(SINGLE, PAIR, 2 * HEAD, 8, atom_feature_dim=264, **sizes))
        yield whole.pairwise_conditioner
    sizes["dim_fourier"] = 8
    if package == "boltz":
        first = find(f"{modules}.diffusion.DiffusionModule")
        yield first(SINGLE, PAIR, 2 * HEAD, 8, atom_feature_dim=264, **sizes)
    diffusion = "diffusionv2" if package == "boltz" else "diffusion"
    if denoiser := find(f"{modules}.{diffusion}.DiffusionModule"):
        extras = [{"predict_res_type": True}, {"gaussian_random_3d_encoding_dim": 6}]
        for options in [{}, *(extras if package == "boltzgen" else ())]:
            yield denoiser(SINGLE, 2 * HEAD, **sizes, **options)
    for version in "", "v2":
        find(f"{package}.model.loss.diffusion{version}.weighted_rigid_align")


def protenix():
    """With torch's layer norm, and with the one that it compiles."""
    block = find("protenix.model.modules.pairformer.PairformerBlock")
    find("protenix.model.protenix.sample_diffusion")
    homes = "protenix.model.triangular.layers", "protenix.openfold_local.model.primitives"
    home = next(sys.modules[name] for name in homes if name in sys.modules)
    compiled = find("protenix.model.layer_norm.layer_norm.FusedLayerNorm")
    stack, encoder, decoder = (
        find(f"protenix.model.modules.transformer.{name}")
        for name in ("DiffusionTransformer", "AtomAttentionEncoder", "AtomAttentionDecoder")
    )
    denoiser = find("protenix.model.modules.diffusion.DiffusionModule")
    one = {"n_blocks": 1, "n_heads": 1}
    atoms = {"c_token": 24, "c_atom": HEAD, "c_atompair": 8, **one}
    for is_compiled, single in itertools.product((False, True), (SINGLE, 0)):
        with mock.patch.dict(vars(home), fastln_is_installed=is_compiled, FusedLayerNorm=compiled):
            made = block(4, PAIR, single, c_hidden_mul=PAIR, c_hidden_pair_att=8, no_heads_pair=2)
            made = nn.ModuleList([made])
            for on in (False, True) if single else ():
                made.append(stack(2 * HEAD, 24, PAIR, 2, 2, cross_attention_mode=on))
                made.append(encoder(on, c_s=SINGLE, c_z=PAIR, **atoms))
            if single:
                made += [
                    decoder(**atoms),
                    denoiser(16.0, HEAD, 8, HEAD, SINGLE, PAIR, 9, one, one, one),
                ]
                made.append(made[-1].diffusion_conditioning)
        yield made


def openfold3():
    block = find("openfold3.core.model.latent.pairformer.PairFormerBlock")
    find("openfold3.core.model.structure.diffusion_module.SampleDiffusion")
    for transition, is_fused in itertools.product(("swiglu", "relu"), (False, True)):
        yield block(SINGLE, PAIR, 8, 4, PAIR, 8, 2, transition, 2, 0.25, is_fused, 1e9)
    stack = find("openfold3.core.model.layers.diffusion_transformer.DiffusionTransformer")
    sizes = {"c_a": 2 * HEAD, "c_s": 24, "c_z": PAIR, "c_hidden": HEAD, "no_heads": 2}
    is_older = "use_ada_layer_norm" in stack.__init__.__code__.co_varnames
    options = {"inf": 1e9} | ({"use_ada_layer_norm": True} if is_older else {})
    for queries, keys in (None, None), (32, 64):
        yield stack(**sizes, no_blocks=2, n_transition=2, n_query=queries, n_key=keys, **options)
    atoms = {"c_atom": HEAD, "c_atom_pair": 8, "c_token": 2 * HEAD, "c_hidden": HEAD, "no_heads": 1}
    atoms |= {"no_blocks": 1, "n_transition": 2, "n_query": 32, "n_key": 64, **options}
    reference = SimpleNamespace(element=5, name_chars=256)
    trunk = {"c_s": SINGLE, "c_z": PAIR}
    tokens = sizes | trunk | options | {"no_blocks": 1, "n_transition": 2}
    conditioning = {"c_s_input": 9, "c_fourier_emb": 8, "sigma_data": 16.0, **trunk}
    conditioning |= {"max_relative_idx": 4, "max_relative_chain": 1}
    config = SimpleNamespace(
        diffusion_module=find("ml_collections.ConfigDict")(conditioning | {"c_token": 2 * HEAD}),
        diffusion_conditioning=conditioning,
        atom_attn_enc=atoms | trunk | {"c_atom_ref": reference},
        diffusion_transformer=tokens | {"n_query": None, "n_key": None},
        atom_attn_dec=atoms,
    )
    yield (whole := find("openfold3.core.model.structure.diffusion_module.DiffusionModule")(config))
    yield from (whole.diffusion_conditioning, whole.atom_attn_enc, whole.atom_attn_dec)
    yield type(whole.diffusion_conditioning)(**conditioning, tune_chunk_size=True)
    yield type(whole.atom_attn_enc)(reference, add_noisy_pos=False, **atoms)


def openfold():
    attention = importlib.import_module("openfold.model.triangular_attention")
    multiplication = importlib.import_module("openfold.model.triangular_multiplicative_update")
    for node in "StartingNode", "EndingNode":
        yield getattr(attention, f"TriangleAttention{node}")(PAIR, 8, 2)
    for kind, direction in itertools.product(("", "Fused"), ("Outgoing", "Incoming")):
        with contextlib.suppress(AttributeError):  # version 1 has no fused one
            yield getattr(multiplication, f"{kind}TriangleMultiplication{direction}")(PAIR, PAIR)
    yield find("openfold.model.pair_transition.PairTransition")(PAIR, 2)
    yield find("openfold.model.evoformer.MSATransition")(PAIR, 2)


def rf3():
    """To predict, it may swap its layer norms of 64 to 256 channels for a class of its own."""
    layers, width = "rf3.model.layers", 64
    swap = find(f"{layers}.inference_kernels.enable_exact_kernels")
    for is_swapped in (False, True) if swap else (False,):
        made = nn.ModuleList([find(f"{layers}.layer_utils.Transition")(1, width)])
        for direction, is_start in ("outgoing", True), ("incoming", False):
            made += [
                find(f"{layers}.attention.TriangleMultiplication")(width, direction=direction),
                find(f"{layers}.attention.TriangleAttention")(width, 2, 8, start_node=is_start),
            ]
        stack = find(f"{layers}.af3_diffusion_transformer.DiffusionTransformer")
        # Atoms' widths and tokens', of which other norms are swapped.
        for sizes, heads in ((64, 64, PAIR), 2), ((48, 24, 64), 1):
            for on in True, False:
                block = {"no_residual_connection_between_attention_and_transition": on}
                made.append(stack(*sizes, 2, block | {"n_head": heads, "kq_norm": on}))
        for layer in made.modules():
            if hasattr(layer, "force_bfloat16"):  # with which some versions need autocast
                layer.force_bfloat16 = False
        if is_swapped:
            swap(made)
        yield made


def transformers():
    widths = {"sequence_head_width": 8, "pairwise_head_width": 8}
    config = SimpleNamespace(
        sequence_state_dim=SINGLE, pairwise_state_dim=PAIR, dropout=0.1, **widths
    )
    yield find("transformers.models.esm.modeling_esmfold.EsmFoldTriangularSelfAttentionBlock")(
        config
    )
    second = "transformers.models.esmfold2.modeling_esmfold2.EsmFold2"
    if multiplication := find(f"{second}TriangleMultiplicativeUpdate"):
        for is_outgoing in True, False:
            config = SimpleNamespace(pairwise_hidden_size=PAIR, chunk_size=8)
            yield multiplication(config, is_outgoing)
        yield find(f"{second}Transition")(PAIR, 32, 8)


def esm():
    yield find("esm.models.esmfold2.layers.PairUpdateBlock")(PAIR)


# By the name of the package that one installs.
BUILDERS = {
    "boltz": boltz,
    "boltz-community": boltz,
    "boltzgen": lambda: boltz("boltzgen"),
    "protenix": protenix,
    "openfold3": openfold3,
    "openfold": openfold,
    "rc-foundry": rf3,
    "transformers": transformers,
    "esm": esm,
}


def of(package):
    finder = Absent()
    sys.meta_path.append(finder)
    try:
        return list(BUILDERS[package]())
    finally:
        sys.meta_path.remove(finder)
