"""The tests behind `alexnet-cupy check`, and the measurements behind `alexnet-cupy bench`."""
