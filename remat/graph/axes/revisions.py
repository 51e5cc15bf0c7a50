"""Revisions of the axis rules, and of the search that uses them.

A saved plan counts ops, groups and ways as the rules of its day ordered them. So a change that can alter
those for some program starts a revision, and applies only from that revision on.
"""

FIRST = 1
# Scatters pair rows, more index arithmetic is folded, `eye(n)[y]` needs no table, and custom_vjp is proved.
# Regions and loops leave their plain forms; see `remat.regions.forms`.
SECOND = 2

LATEST = SECOND
