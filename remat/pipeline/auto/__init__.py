"""An unannotated loss, cut into pipeline stages by cost.

parameters/   the user's tree, divided among the stages and put together again
cuts/         where to cut, and the stage that owns each parameter
split         the loss, traced and cut for one set of shapes, in the form that the executor runs
calls         a call's arguments to that form, and the stages' results back
choosing      even cuts, or under a limit on memory, those that make the step faster
summary       what `plan_for` prints
"""

from remat.pipeline.auto.pipeline import auto_pipeline

__all__ = ["auto_pipeline"]
