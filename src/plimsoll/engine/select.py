"""Choosing an engine, and refusing what cannot work before any model loads."""

from importlib.util import find_spec

from plimsoll.config.settings import Precision, Settings
from plimsoll.engine.base import BuildObjective, Engine
from plimsoll.engine.ddp import DdpEngine
from plimsoll.engine.optimizers import ELEMENTWISE, OptimizerRecipe
from plimsoll.engine.ranks import Ranks
from plimsoll.errors import InputError, missing_extra


def check_combination(settings: Settings) -> None:
    if settings.engine == "ddp":
        if settings.offload:
            raise InputError("--offload is a feature of ZeRO.", "Add --engine zero2, or drop --offload.")
        return
    if settings.optim not in ELEMENTWISE:
        raise InputError(
            f"--optim {settings.optim} needs whole parameters, and --engine {settings.engine} hands it flat slices.",
            f"Use --engine ddp, or --optim {' or '.join(ELEMENTWISE)}.",
        )
    if settings.load_in_4bit:
        raise InputError("ZeRO cannot cast or shard 4-bit weights.", "Use --engine ddp, or drop --load-in-4bit.")
    if settings.halve_on_oom and settings.engine != "zero1":
        raise InputError(
            f"--halve-on-oom redoes a step in place, which --engine {settings.engine} cannot.",
            "Use --engine ddp or zero1, or drop --halve-on-oom.",
        )
    if settings.engine == "zero3" and settings.torch_compile is True:
        raise InputError(
            "--torch-compile cannot trace the hooks with which --engine zero3 gathers its weights.",
            "Use --engine zero2, or drop --torch-compile.",
        )
    for package in ("deepspeed", "accelerate"):
        if not settings.dry_run and find_spec(package) is None:
            raise missing_extra(f"--engine {settings.engine}", package, "zero")


def open_engine(build: BuildObjective, recipe: OptimizerRecipe, precision: Precision, ranks: Ranks) -> Engine:
    if recipe.settings.engine == "ddp":
        return DdpEngine(build, recipe, precision, ranks)
    from plimsoll.engine.zero import ZeroEngine

    return ZeroEngine(build, recipe, precision, ranks)
