"""How steps are executed. It changes the rounding of a gradient, and never its value."""

from plimsoll.config.settings import PLAIN_ENGINE, Batching, EngineName
from plimsoll.storage.files import Frozen


class Recomputation(Frozen):
    """What a forward does not keep on the device for its backward. It may change from one micro-batch to the next."""

    cheap_parts: bool = False
    """In the blocks that are not recomputed whole: what follows from kept tensors without a matmul."""
    blocks: int = 0
    """How many are recomputed whole, from the first on."""
    tile_tokens: int | None = None
    """The feed-forward layers run on this many tokens at a time."""
    offloaded_inputs: int = 0
    """How many of the recomputed blocks, from the first on, keep their input in host memory."""


class Placement(Frozen):
    """Where the weights, the gradients and the optimizer's state lie. To change it, the engine is built again."""

    engine: EngineName = PLAIN_ENGINE
    keeps_weights: bool = False
    """Under FSDP, each rank has whole weights and gradients during a step, so only the optimizer is sharded."""
    across_machines: bool = False
    """Under FSDP, the shards lie on all ranks. Otherwise each machine has a copy of them."""
    offload: bool = False
    """The optimizer's state is in host memory."""
    accumulates: bool = True
    """If not, a rank's share of a step is one micro-batch, so 16-bit weights need no fp32 sum of their gradients."""


class Execution(Frozen):
    micro_tokens: int
    batching: Batching
    loss_chunk: int
    recomputation: Recomputation = Recomputation()
    placement: Placement = Placement()
