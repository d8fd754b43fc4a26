"""The former home of these names."""

from permlm.merging import input_columns, with_parts
from permlm.messages import Tally, excerpt, printable, report, say, summed_reports
from permlm.progress import Meter

__all__ = ["Meter", "Tally", "excerpt", "input_columns", "printable", "report", "say", "summed_reports", "with_parts"]
