"""What a run did and found."""

from .report import REPORT, Artifact, Converted, Outcome, Report, read_artifacts

__all__ = ["REPORT", "Artifact", "Converted", "Outcome", "Report", "read_artifacts"]
