"""Schedule nodes, whose forward and backward passes the user calls."""
