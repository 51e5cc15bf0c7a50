"""One table of what each primitive is: its kind, cost, linearity, axis rule and effects.

>>> Kind.ELEMENTWISE in TABLE["div"].kind, TABLE["floor"].derivative.name
(True, 'ZERO')

`table` has the entries and `traits` their fields. The other modules hold the rules that entries name.
"""

from remat.compat.effects import Effect
from remat.graph.primitives.table import TABLE, effects_of, is_a, names_of, traits_of
from remat.graph.primitives.traits import Derivative, Kind, Traits

__all__ = ["TABLE", "Derivative", "Effect", "Kind", "Traits", "effects_of", "is_a", "names_of", "traits_of"]
