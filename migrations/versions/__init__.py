"""The revisions of the jobs' schema."""
