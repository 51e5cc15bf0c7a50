"""An unannotated loss, cut into pipeline stages by cost.

`tracing` makes a graph of the loss, `layout` chooses the cuts and gives each parameter an owner, `chain`
makes the stages, and `split` hands them to the executor.
"""

from remat.pipeline.auto.pipeline import auto_pipeline

__all__ = ["auto_pipeline"]
