# One summer of Sentinel-2 over the hills north of Athens, from Earth Search:
#
#   raycd plan jobs/sentinel2-region.yaml
#   raycd run jobs/sentinel2-region.yaml
#
# The imagery is public and needs no credentials. Its scale, offset and cloud mask come from the items.

inputs:
  - stac: https://earth-search.aws.element84.com/v1
    collections: [sentinel-2-c1-l2a]
    max_cloud: 30  # percent of a scene; the clouds that remain are masked
aoi: [23.75, 38.0, 24.05, 38.25]  # west, south, east, north
start: 2024-06
end: 2024-09

bands: [red, nir, swir16, swir22]  # burns and clearings show best in these
resolution: 20

# On a cluster, name a bucket instead: -o s3://my-bucket/athens.zarr
output: athens.zarr
