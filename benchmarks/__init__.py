"""Speed, as ratios within one interleaved run."""
