"""report.html: one file, with no script and no link to another, that explains what a run found."""
