"""Many runs on equal terms, and what they show."""
