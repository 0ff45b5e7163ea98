"""What a folder declares: its kernels, its op, or both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape, View
from evoformer.archs.families import Family
from evoformer.runtime.abi import StepProblem, Type

# By unit, the names of its kernels.
Contents = Mapping[str, frozenset[str]]

FLOATS = (Type.F16, Type.BF16, Type.F32, Type.F64)


@dataclass(frozen=True)
class UnitSource:
    """How to compile one file of a module, and the kernels that must be found in it."""

    name: str  # unique among all folders
    source: str  # relative to csrc/
    kernels: tuple[str, ...]
    defines: tuple[str, ...] = ()  # beside EVO_UNIT and EVO_FEATURES, which every unit gets
    declares_shared_bytes: bool = True  # each kernel K has a constant named K_shared_bytes


def unit(name: str, source: str, stems: Sequence[str], *defines: str) -> UnitSource:
    """One whose kernels are declared by EVO_KERNEL. `source` is relative to csrc/ops."""
    kernels = tuple(f"evoformer_{stem}_{name}" for stem in stems)
    return UnitSource(name, f"ops/{source}", kernels, defines)


@dataclass(frozen=True)
class KernelSet:
    """What the builder and the audit know of a folder in csrc/ops."""

    name: str
    problems: tuple[type[StepProblem], ...]  # one for each EVO_DEFINE_STEP in its host code
    units: Callable[[Family], Iterable[UnitSource]]
    # By family: what even the oldest stored modules hold of it.
    first_release: Mapping[str, Contents] = field(default_factory=dict)


class Argument(NamedTuple):
    """A caller's tensor, before it is checked. Under a tracer its sizes are symbols."""

    shape: Shape
    type: Type  # ABSENT for any that no kernel reads
    dtype: str  # the framework's name for it


Arguments = Mapping[str, Argument | None]


class Values(NamedTuple):
    """An input of a trial: normal values or, with a share, a mask that drops so many."""

    shape: Shape
    type: Type
    deviation: float = 1.0
    mean: float = 0.0
    dropped: float | None = None  # a bool mask is False there, and any other -1e9


class Trial(NamedTuple):
    """A call that the doctor makes, beside the op's formula in float64."""

    where: str  # completes "dq at ..."
    inputs: Mapping[str, Values]
    options: Any
    has_gradients: bool = True


class Op:
    """A function with its gradient. A front end needs nothing else to serve it."""

    name: str  # of its folder
    function: str  # in errors and counts, and under torch.ops.evoformer
    inputs: tuple[str, ...]
    needs: tuple[str, ...]  # the inputs that are never None
    # A NamedTuple of all else that a call depends on. Traced programs store the fields that have
    # no default, which are each a Type, a float, an int or a bool.
    options_type: Any
    # The inputs that get gradients, by the argument that asks for them, or "" for always.
    gradients: Mapping[str, tuple[str, ...]]
    outputs: tuple[str, ...] = ("out",)  # only the first has a gradient
    saved: tuple[str, ...] = ()  # what the backward pass needs, beside the inputs
    kept: tuple[str, ...] = ()  # more that eager mode saves, but that it can find again
    # A caller whose weights stay the same may keep what `prepare` makes of them, and drop them.
    # It must then check the call itself, since neither pass has all the inputs.
    constants: tuple[str, ...] = ()  # the inputs that it reads. The first is never None
    prepared: tuple[str, ...] = ()  # what it gives, which `forward` finds among its views
    titles: Mapping[str, str] = {}  # for inputs that errors do not call by their names
    is_counted = True
    schemas: tuple[str, str] | None = None  # where stored programs hold others than torch would get

    def __init__(self) -> None:
        # Dynamo in torch 2.4 reads tables and types from an object, but not from its class.
        for name in dir(self):
            if not name.startswith("_") and isinstance(value := getattr(self, name), dict | type):
                setattr(self, name, value)

    def check(self, arguments: Arguments, options: Any, is_on_gpu: bool) -> bool:
        """Raises TypeError or ValueError on bad input. If False, it runs plain on a GPU too."""
        raise NotImplementedError

    def results(self, arguments: Arguments, options: Any) -> Mapping[str, tuple[Shape, Type]]:
        """The outputs and the saved tensors, as tracers need them."""
        raise NotImplementedError

    def prepare(self, r: Recorder, views: Views, options: Any) -> Views:
        return {}

    def forward(self, r: Recorder, views: Views, options: Any, is_saving: bool) -> Views:
        """The outputs and, if it is saving, the saved tensors and any kept ones."""
        raise NotImplementedError

    def backward(
        self, r: Recorder, views: Views, options: Any, wanted: set[str]
    ) -> Mapping[str, View | None]:
        """By input, gradients in any type. `views` also has "dout", and what was saved or kept."""
        raise NotImplementedError

    def formula(self, xp: Any, options: Any, **inputs: Any) -> Any:
        """The first output, in the functions of a namespace such as torch or jax.numpy."""
        raise NotImplementedError

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterable[Trial]:
        """Together they reach every kernel. Brief ones load few units."""
        raise NotImplementedError

    # ---- Sharding

    independent: tuple[str, ...] = ()  # the axes that can be split with no exchange
    exchanged: str | None = None  # one that its passes can split, given the option `ranks`
    placed_alike: tuple[str, ...] = ()  # the inputs that must be split as the first is
    gathered: tuple[str, ...] = ()  # those that may be split in any way

    def last_axes(self, options: Any) -> Mapping[str, tuple[str, ...]]:
        """Of each output and input, but for weights. Any axes before them are batch axes."""
        return {}

    def is_turned(self, options: Any) -> bool:
        """Whether the ranks must first exchange the split axis with the next."""
        return False


def check_broadcast(name: str, given: Shape, shape: Shape, axes: str) -> None:
    fits = len(given) <= len(shape)
    for axis in range(-min(len(given), len(shape)), 0):
        fits = fits and (given[axis] == 1 or given[axis] == shape[axis])
    if not fits:
        raise ValueError(
            f"{name} has shape {list(given)}, which does not broadcast to {axes} = "
            f"{list(shape)}. Give it an axis of size 1 wherever it is shared."
        )


class PredictionOp(Op):
    """It lists `gradients` all the same, so that asking for one is an error and not a zero."""

    stands_for = "layers"  # of a model

    def backward(self, r: Recorder, views: Views, options: Any, wanted: set[str]) -> NoReturn:
        raise NotImplementedError(
            f"evoformer {self.name} is for prediction, and has no gradient. To train, run the "
            f"model's own {self.stands_for}."
        )
