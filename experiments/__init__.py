"""The paper's experiments that take more than one run. They only call the command line."""
