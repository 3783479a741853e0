"""Execution settings, which change how fast a study runs and not what it computes."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fljax.engine.local.loops import Loop
from fljax.engine.settings import Section
from fljax.models.tuned.strategies import ByLayer, Strategy
from fljax.study.validation import validate

Several = Annotated[int, Field(ge=1)]

MAX_SHARED_CELLS = 32
"""More cells than this gain nothing by training together, and each finishes later."""
KEPT_MB = 256


class Execution(Section):
    lanes: Several | Literal["busy", "all"] | None = None
    """Clients trained at once. By default a CPU has one per device, and an accelerator as many as fit and stay busy."""
    cells: Several | None = None
    """Cells of one task that train together; by default one on a CPU, or on an accelerator all that fit, up to 32."""
    devices: Several | None = None
    """Local devices that the lanes are spread over; by default all. Each CPU core, up to 8, is a device."""
    loop: Loop | None = None
    """`device` compiles a round's steps as one loop. It is the default, but for deep or users' CNNs on a CPU."""
    conv: Literal["auto", Strategy] | ByLayer = "auto"
    """How convolutions are computed on several lanes, for all layers or by kind of layer; `auto` times the choices."""
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    """A device's memory; by default what the device reports."""
    checkpoint_seconds: float = Field(default=60, ge=0)
    """Time between checkpoints; 0 writes one after every round."""
    keep_state: bool | None = None
    """Whether a done cell keeps its state, so that more `rounds` go on from it; by default if that is within 256 MB."""
    floors: bool = True
    """Whether a study with an ASR and no clean model trains one for each task and seed, to measure the ASR's floor."""

    @field_validator("conv", mode="before")
    @classmethod
    def _by_layer(cls, value: object) -> object:
        """Validated apart, so that a mistake is explained for a mapping and not for each form that `conv` takes."""
        return validate(ByLayer, value) if isinstance(value, Mapping) else value

    def keeps(self, state_bytes: int) -> bool:
        return state_bytes <= KEPT_MB * 10**6 if self.keep_state is None else self.keep_state
