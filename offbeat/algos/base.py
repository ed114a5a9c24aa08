"""What an algorithm is: settings, networks, ordered phases, target updates and a way to act.

A loss is a pure function. It never calls `backward`, steps an optimiser, reads a tensor's value
or draws random numbers; the learner does all of that, for every algorithm alike.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from torch import Generator, Tensor, nn
from torch.nn import Dropout as Dropout  # the learner seeds it

from offbeat.algos.nets.encoders import Encoder
from offbeat.algos.nets.observation import Observation
from offbeat.algos.sampling import WholeLog as WholeLog
from offbeat.algos.sampling import Window as Window
from offbeat.algos.sampling import is_sampler
from offbeat.core import plugins
from offbeat.core.columns import Column as Column
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits as Traits
from offbeat.errors import SettingError, suggestion

Batch = Mapping[str, Any]  # tensors, but `obs`, `next_obs` and `final_obs` are `Observation`s
Networks = Mapping[str, Any]  # modules
State = Mapping[str, Tensor]  # what a policy carries from one step to the next
# Entries that a state may have, which the policy fills: with its last action, as the networks gave
# it, and with what that brought, in the log's units, or NaN if the caller does not say.
TAKEN_ACTION, RECEIVED_REWARD = "taken_action", "received_reward"
Schedule = Literal["constant", "cosine"]  # of a learning rate, over the run


def setting(default: Any, low: float = 0, high: float = math.inf) -> Any:
    """A hyperparameter that must lie from `low` to `high`; of a tuple, every entry must."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Step:
    """What a loss may know besides its networks and batch."""

    count: Tensor  # updates before this one
    total: int | None  # updates in the whole job, if known
    noise: Mapping[str, Tensor]
    running: Mapping[str, Tensor]


@dataclass(frozen=True)
class Loss:
    """The learner minimises the mean of `per_row`, weighted if the rows have weights."""

    per_row: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # reported as their means
    shares: Mapping[str, Tensor] = field(default_factory=dict)  # columns for the later phases
    observed: Mapping[str, Tensor] = field(default_factory=dict)  # for the phase's running means


@dataclass(frozen=True)
class Adam:
    lr: float
    schedule: Schedule = "constant"
    weight_decay: float = 0.0
    eps: float = 1e-8
    warmup: int = 0  # updates over which the rate rises from 0


@dataclass(frozen=True)
class Noise:
    """Random numbers for each row: standard normal, or uniform on [0, 1)."""

    shape: tuple[int, ...]
    kind: Literal["normal", "uniform"] = "normal"


@dataclass(frozen=True)
class Phase:
    """One loss, and the networks that it trains on every `period`-th update."""

    name: str
    loss: Callable[[Networks, Batch, Step], Loss]
    trains: Mapping[str, Adam]
    period: int = 1
    noise: Mapping[str, Noise] = field(default_factory=dict)
    running: Mapping[str, float] = field(default_factory=dict)  # running mean -> its rate
    start: int = 0  # it runs from this update until `stop`, and its schedules run over that span
    stop: int | None = None
    clip_norm: float | None = None  # of the gradient of all its networks together


@dataclass(frozen=True)
class Target:
    """A copy of `source` that moves `rate` of the way to it after every `period`-th update."""

    source: str
    rate: float
    period: int = 1


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    name: ClassVar[str]
    handles: ClassVar[tuple[str, ...]] = ("discrete", "continuous")  # kinds of action
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Settings that shape the networks or what they have learned, and so cannot change on resuming.
    fixed_settings: ClassVar[tuple[str, ...]] = ()

    gamma: float = setting(0.99, high=1)
    hidden: tuple[int, ...] = setting((256, 256), low=1)
    encoder: Any = None  # a subclass of `Encoder`, or its "package.module:Name"

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))
        if self.encoder is not None:
            object.__setattr__(self, "encoder", plugins.load(self.encoder, Encoder))
        for each in fields(self):
            value = getattr(self, each.name)
            if "range" in each.metadata and value is not None:
                low, high = each.metadata["range"]
                if not all(
                    low <= v <= high for v in (value if isinstance(value, tuple) else [value])
                ):
                    rule = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise SettingError((each.name,), f"it should be {rule}, not {value}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """The algorithm with a paper's settings."""
        return cls(**cls.preset_settings(name) | changes)

    @classmethod
    def preset_settings(cls, name: str) -> dict[str, Any]:
        if name not in cls.presets:
            hint = suggestion(name, cls.presets) if cls.presets else "It has none."
            raise SettingError(("preset",), f"{cls.name} has no preset {name!r}. {hint}")
        return dict(cls.presets[name])

    def suited_to(self, traits: Traits, spec: DataSpec) -> dict[str, Any]:
        """Defaults for such a log, by a job's dotted keys. What the job sets counts first."""
        return {}

    @property
    def has_suited_defaults(self) -> bool:
        """A user's subclass of a built-in algorithm keeps the defaults that it was written for."""
        return "suited_to" in vars(type(self))

    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The batch columns that the losses read."""

    @abstractmethod
    def networks(self, spec: DataSpec) -> dict[str, nn.Module]:
        """Freshly initialised networks by name, without their targets."""

    @abstractmethod
    def phases(self, spec: DataSpec) -> tuple[Phase, ...]:
        """The parts of one update, in order."""

    def extra_columns(self, spec: DataSpec) -> Mapping[str, Column]:
        """More columns, which reach the losses with their declared dtype and shape."""
        return {}

    def sample(self, window: Window, index: Tensor, rng: Generator) -> Mapping[str, Tensor]:
        """The batch for the rows at `index`. An override may add goals, sequences or shifts."""
        return window.rows(index)

    @property
    def has_sampler(self) -> bool:
        return type(self).sample is not Algorithm.sample and is_sampler(type(self).sample)

    def prepare_networks(self, nets: Networks, log: WholeLog) -> None:  # noqa: B027
        """Fill the networks' buffers in place, before the first update: with counts or scales."""

    @property
    def prepares_networks(self) -> bool:
        return type(self).prepare_networks is not Algorithm.prepare_networks

    def targets(self) -> dict[str, Target]:
        return {}

    def n_step(self, spec: DataSpec) -> int:
        """The steps that a row's `reward` and `discount` span, unless the job says otherwise."""
        return 1

    def acts_with(self, spec: DataSpec) -> tuple[str, ...]:
        """The networks that a policy keeps."""
        return ("actor",)

    def acting_noise(self, spec: DataSpec) -> Mapping[str, Noise]:
        """The random numbers that `act` takes as `noise`, as a flow or diffusion policy does."""
        return {}

    def initial_state(self, spec: DataSpec) -> State:
        """One episode's state at its start. `act` then takes `state`, and also returns the next."""
        return {}

    def act(self, nets: Networks, obs: Observation) -> Any:
        """A distribution over each row's actions."""
        return nets["actor"](obs)
