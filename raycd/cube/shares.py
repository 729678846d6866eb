"""The share of each date's area that changed, and the dates on which it is implausible."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping

from raycd.cube.manifest import Manifest

IMPLAUSIBLE = 0.3  # whatever the other dates show
NOTABLE, TIMES_USUAL = 0.1, 5  # a smaller share is implausible only among far quieter dates
FEWEST_OTHERS = 3  # dates that say what is usual
FEWEST_PIXELS, LEAST_OF_LARGEST = 256, 0.02  # a gap in the clouds says nothing of its date


def changed_shares(manifest: Manifest) -> dict[str, float]:
    """By date, the share of its answered area that changed, unless that area is a trifle."""
    largest = max((answered for _, answered in manifest.counts.values()), default=0)
    return {
        manifest.dates[step + 1].partition(":")[0]: changed / answered
        for step, (changed, answered) in sorted(manifest.counts.items())
        if answered >= max(FEWEST_PIXELS, LEAST_OF_LARGEST * largest)
    }


def suspect_dates(shares: Mapping[str, float]) -> dict[str, float]:
    """Those of `changed_shares` that are likelier haze, snow or a wrong offset than change."""
    limit = IMPLAUSIBLE
    if len(shares) > FEWEST_OTHERS:
        limit = min(limit, max(NOTABLE, TIMES_USUAL * statistics.median_low(shares.values())))
    return {date: round(share, 4) for date, share in shares.items() if share >= limit}


def find_suspect_shares(manifest: Manifest, outlier_dates: Collection[str]) -> dict[str, float]:
    """Return the changed share of each suspect date and of each of `outlier_dates`, by date."""
    shares = dict.fromkeys(outlier_dates, 0.0)
    for step, (changed, answered) in manifest.counts.items():
        if answered and (date := manifest.dates[step + 1].partition(":")[0]) in shares:
            shares[date] = round(changed / answered, 4)
    return dict(sorted((shares | suspect_dates(changed_shares(manifest))).items()))
