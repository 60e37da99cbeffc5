"""`show`: gathers what each view of a net draws."""
