"""Reads and writes files so that neither a crash nor an untrusted file does harm."""
