"""The paper's claims, put to the test. `python -m experiments --help` lists them, and `docs/paper.md` has the verdicts."""
