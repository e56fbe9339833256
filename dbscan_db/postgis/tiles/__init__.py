"""Tables larger than memory: tiles that are clustered separately, locally or on Dask, and stitched."""
