"""What a lowering rule is told."""

from __future__ import annotations

from jax.interpreters.mlir import LoweringRuleContext


def lowering_target(context: LoweringRuleContext) -> tuple[set[str], int | None]:
    """A lowering rule's platforms, as `Device.platform` spells them, and its number of devices."""
    platforms = context.platforms or context.module_context.platforms
    device_count = getattr(context.module_context.axis_context, "num_devices", None)
    return {"gpu" if name in ("cuda", "rocm") else name for name in platforms}, device_count
