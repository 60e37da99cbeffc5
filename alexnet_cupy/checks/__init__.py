"""What `alexnet-cupy check` runs, so that users can see their own cards agree with NumPy."""
