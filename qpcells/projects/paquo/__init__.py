"""The user's own QuPath, driven through paquo in a child process."""
