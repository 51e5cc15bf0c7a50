"""How each op splits into tiles. The table of primitives names these rules."""
