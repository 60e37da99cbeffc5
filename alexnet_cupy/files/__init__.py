"""Reading and writing files, so that neither a crash nor a stranger's file does harm."""
