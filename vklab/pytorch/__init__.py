"""All that knows torch. Only its child process imports torch itself."""
