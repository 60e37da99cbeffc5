"""The paper's claims, put to the test. `docs/paper.md` has the verdicts."""
