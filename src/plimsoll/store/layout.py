"""The names in a run's folder, and in its Hub repo, that both the store and the trainer need."""

FINAL = "final"
SUMMARY = "run_summary.json"
REPORT = "report.html"
PROBE = "probe.json"
