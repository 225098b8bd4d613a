"""The user's card is the last test: before step 1, the run keeps those parts of the tuned route that pass on it.

The tests are the first guard. This one is against what they cannot see: another card, driver, compiler or release.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from plimsoll.data.sampling.steps import Feed
from plimsoll.data.shards.cache import cache_folder
from plimsoll.engine.precision import DTYPES
from plimsoll.errors import first_line
from plimsoll.model.blueprint import Blueprint
from plimsoll.model.families import why_not_fast
from plimsoll.model.network import Part, Route
from plimsoll.model.ops.compile import keep_compiled_code_in, root_cause
from plimsoll.model.ops.layers import default_chunk
from plimsoll.training.comparison import Comparison
from plimsoll.training.compiling import should_compile, showing_progress
from plimsoll.training.notes import Notes
from plimsoll.training.recovery import DeviceLostError
from plimsoll.training.rig import Rig

log = logging.getLogger(__name__)


def choose_route(rig: Rig, blueprint: Blueprint, feed: Feed, total_steps: int, notes: Notes) -> None:
    """Leaves the engine on the fastest route that passed, and says what it had to go without."""
    wanted = _wanted(rig, should_compile(rig, blueprint, feed, total_steps))
    # The compiled loss is tuned for the chunk that it first sees.
    rig.engine.objective.loss_chunk = default_chunk(blueprint.embedding_rows, rig.ranks.device)
    with rig.leaving_no_trace():
        failure_of = partial(_failure_of, rig, notes, Comparison(rig, blueprint, feed.longest, Route(wanted.kernel)))
        route = wanted if failure_of(wanted, "all parts") is None else _parts_that_pass(wanted, failure_of)
    rig.engine.take(route)
    rig.engine.objective.checkpoint_activations(False)
    rig.meter.release()


def _wanted(rig: Rig, compiled: bool) -> Route:
    objective, reason = rig.engine.objective, why_not_fast(rig.engine.objective.model)
    if reason is not None:
        log.warning("The model takes its own forward, on padded batches and with full logits: %s.", reason)
    kernel = objective.route.kernel
    if reason is None and kernel == "sdpa" and getattr(objective.model.config, "attn_logit_softcapping", None):
        # transformers' sdpa would leave the cap out.
        kernel = "eager"
    in_place = rig.engine.accumulates_in_place
    route = Route.fastest(kernel, rig.ranks.device, DTYPES[rig.precision], reason is None, in_place, compiled)
    if compiled:
        keep_compiled_code_in(cache_folder(rig.settings.cache_dir))
        if Part.COMPILED_BLOCKS not in route:
            log.warning("Going on without %s, which need Plimsoll's own attention.", Part.COMPILED_BLOCKS.value)
    return route


def _parts_that_pass(wanted: Route, failure_of: Callable[[Route, str], str | None]) -> Route:
    """Adds one part at a time, to find which is to blame."""
    route = Route(wanted.kernel)
    for part in (part for part in Part if part in wanted):
        larger = route.adding(part)
        if larger == route:
            log.warning("Going on without %s too, for the same reason.", part.value)
        elif failure := failure_of(larger, part.value):
            log.warning("Going on without %s: %s.", part.value, failure)
        else:
            route = larger
    return route


def _failure_of(rig: Rig, notes: Notes, comparison: Comparison, route: Route, name: str) -> str | None:
    """Why the route cannot be used, on any rank."""
    note = f"check of {name} on {rig.ranks.local_rank}"
    if not any(rig.ranks.together(lambda: notes.get(note))):
        # A bad kernel can end the process. The restart then finds this note.
        notes.put(note, "the workers died while they tried it")
        notes.put(note, failure := _try(comparison, route))
        if failure and not _still_works(rig.ranks.device):
            # Every later part would fail too, and be blamed.
            raise DeviceLostError(f"the check of {name}", failure)
    return next(filter(None, rig.ranks.together(lambda: notes.get(note))), None)


def _try(comparison: Comparison, route: Route) -> str | None:
    try:
        with showing_progress(route.compiled) if route.compiled else nullcontext():
            return comparison.difference(route)
    except Exception as error:
        cause = root_cause(error)
        return f"it failed with {type(cause).__name__}: {first_line(cause)}"


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False
