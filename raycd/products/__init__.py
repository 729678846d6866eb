"""What people take away from a cube: polygons, COGs, STAC, totals and the report."""
