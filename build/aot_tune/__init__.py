"""Times the candidates of the manifest's contests on a GPU. docs/tuning.md describes it."""
