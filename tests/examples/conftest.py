collect_ignore = ["probes"]  # They import the trainers, and run in the trainers' environments.
