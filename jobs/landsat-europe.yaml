# One summer of Landsat 8 and 9 over Europe, on a cluster of GPUs:
#
#   ray job submit --working-dir jobs -- raycd plan landsat-europe.yaml
#   ray job submit --working-dir jobs -- raycd run landsat-europe.yaml
#
# You pay for the reads. Plan first, and run in us-west-2, where the bucket is.

inputs:
  - stac: https://landsatlook.usgs.gov/stac-server
    collections: [landsat-c2l2-sr]
    max_cloud: 40
    query:
      platform: {in: [LANDSAT_8, LANDSAT_9]}
      landsat:collection_category: {eq: T1}
input_storage: {requester_pays: true}  # reads each asset's s3://usgs-landsat link
aoi: [-11, 35, 32, 71]
start: 2024-06
end: 2024-08

crs: EPSG:3035  # one equal-area grid for scenes of many UTM zones
resolution: 30
align: none  # Tier 1 scenes are registered to within half a pixel, and this saves a pass

detector: features  # a pretrained encoder, which each node downloads once
device: cuda  # asks an autoscaler for GPUs, also when the cluster has none yet
workers: 32   # at most; work starts with the first
cpus_per_worker: 4  # for reading; raycd cannot count the cores of nodes that are not there yet

output: s3://my-bucket/europe-2024.zarr
