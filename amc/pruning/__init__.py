"""Statistics, channel ranking, refit and the fast evaluator."""
