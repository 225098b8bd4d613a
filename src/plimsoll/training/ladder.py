"""What to give up after an OOM, and when to take it back: first the budget, then stored activations."""

from collections.abc import Sequence

from plimsoll.checkpoint.state import Execution, Ladder

FIRST_PATIENCE = 16


def descend(execution: Execution, positions: int, samples: int, may_checkpoint: bool) -> Execution | None:
    """The rung below the one on which this micro-batch ran out of memory, if there is one."""
    if samples > 1:
        return execution.model_copy(update={"micro_tokens": max(1, positions // 2)})
    if may_checkpoint and not execution.grad_ckpt:
        return execution.model_copy(update={"grad_ckpt": True})
    return None


def lowest(executions: Sequence[Execution]) -> Execution:
    return executions[0].model_copy(
        update={
            "micro_tokens": min(execution.micro_tokens for execution in executions),
            "grad_ckpt": any(execution.grad_ckpt for execution in executions),
        }
    )


def after_step(ladder: Ladder, ended_on: Execution) -> Ladder:
    """Climb one rung after a quiet stretch. A climb that ends in an OOM makes the next stretch four times as long."""
    if ended_on != ladder.now:
        patience = 4 * ladder.patience if ladder.climbing else max(ladder.patience, FIRST_PATIENCE)
        return Ladder(top=ladder.top, now=ended_on, patience=patience)
    if ladder.now == ladder.top:
        return ladder
    if ladder.quiet_steps + 1 < ladder.patience:
        return ladder.model_copy(update={"quiet_steps": ladder.quiet_steps + 1})
    return Ladder(top=ladder.top, now=_climb(ladder.now, ladder.top), patience=ladder.patience, climbing=True)


def _climb(now: Execution, top: Execution) -> Execution:
    if now.grad_ckpt and not top.grad_ckpt:
        return now.model_copy(update={"grad_ckpt": False})
    return now.model_copy(update={"micro_tokens": min(top.micro_tokens, 2 * now.micro_tokens)})
