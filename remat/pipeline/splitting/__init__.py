"""An unannotated loss, cut into pipeline stages by cost.

`microbatching` turns the loss into one microbatch's contribution to it, `layout` chooses the cuts and gives
each parameter an owner, `chain` makes the stages, and `split` hands them to the executor.
"""

from remat.pipeline.splitting.pipeline import auto_pipeline

__all__ = ["auto_pipeline"]
