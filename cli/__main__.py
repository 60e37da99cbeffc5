"""`python -m alexnet_cupy.cli` is `alexnet-cupy`."""

from alexnet_cupy.cli.main import main

if __name__ == "__main__":
    main(prog_name="alexnet-cupy")
