"""What a step keeps and why, and what less memory would cost."""

from remat.reports.frontiers import frontier
from remat.reports.reporting import Report, report

__all__ = ["Report", "frontier", "report"]
