"""The DeepSpeed configuration for a ZeRO stage. Most entries are here to undo a default."""

from typing import Any

from plimsoll.config.settings import Precision, Settings

# DeepSpeed's own sizes are made for clusters: its default reduction bucket alone is 2 GB.
_BUCKET_ELEMENTS = 1 << 22
_SUB_GROUP_ELEMENTS = 1 << 26


def zero_config(settings: Settings, precision: Precision, world_size: int) -> dict[str, Any]:
    stage = int(settings.engine.removeprefix("zero"))
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": _BUCKET_ELEMENTS,
        "allgather_bucket_size": _BUCKET_ELEMENTS,
    }
    if stage > 1:
        # These stages reduce inside backward in any case. On a stream of its own, that overlaps the blocks before.
        zero["overlap_comm"] = True
    if settings.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if stage == 3:
        zero |= {
            "sub_group_size": _SUB_GROUP_ELEMENTS,
            "stage3_prefetch_bucket_size": _BUCKET_ELEMENTS,
            # By default, a model of up to a billion parameters would stay gathered from forward to backward.
            "stage3_max_reuse_distance": _BUCKET_ELEMENTS,
            "stage3_max_live_parameters": _SUB_GROUP_ELEMENTS,
        }
        if settings.offload:
            zero["offload_param"] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        # The number of micro-batches changes from step to step, so the batch sizes here are only placeholders.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "train_batch_size": world_size,
        "gradient_clipping": settings.max_grad_norm,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # A static scale, which the engine moves itself. DeepSpeed's dynamic one raises at its minimum, and at stage 3
        # unscales the step on which it grows by the new value. Under `torch_autocast` it never falls at all.
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1.0},
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
        # torch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
