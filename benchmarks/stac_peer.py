"""The dask peer, fed by odc-stac: python -m benchmarks.stac_peer MODEL ITEMS.json OUTPUT"""

import os
import sys

import dask
import odc.stac
import pystac

from benchmarks.peer import detect

if __name__ == "__main__":
    model, catalogue, output = sys.argv[1:]
    host = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    os.environ.update(AWS_S3_ENDPOINT=host, AWS_HTTPS="NO", AWS_VIRTUAL_HOSTING="FALSE")
    odc.stac.configure_rio(cloud_defaults=True)
    bands = odc.stac.load(pystac.ItemCollection.from_file(catalogue), chunks={"y": 2048, "x": 2048})
    stack = bands.to_dataarray("band").transpose("time", "band", "y", "x")
    with dask.config.set(num_workers=4 * os.cpu_count()):  # most threads wait for the network
        detect(stack, model, *((448, 32) if model == "siamese" else (2048, 0)), output)
