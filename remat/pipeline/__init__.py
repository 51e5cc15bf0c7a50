"""Schedule nodes, schedules and their executor."""

__all__: list[str] = []
