# Keeps a cube up to date with a growing archive. Run the same command every night:
#
#   ray job submit --working-dir jobs -- raycd run nightly.yaml
#
# Only what is new or stale is computed. cluster/ has schedules for cron and Kubernetes.

inputs: s3://my-bucket/scenes/  # dates come from the names
start: 2024-01-01  # keep it fixed, and give no `end`: a start that moves withdraws dates
exclude: []        # scene ids, globs or dates that cannot be mended

# Another model or other settings make a new cube beside the old one. See docs/updating.md.
output: s3://my-bucket/change/{fingerprint}.zarr

detector: spectral  # named, because what `auto` chooses may change with the version
pairing: last-clear  # a change under cloud is reported at the next clear date
