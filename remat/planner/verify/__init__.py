"""Confirming plans: that they are sound, that they fit, and that they are used as they were measured.

measuring    compiles a program's gradient
hints        proves that given decisions keep the gradients
setting      records what a measurement was made under
guard        notices when the loss is differentiated in another way
"""
