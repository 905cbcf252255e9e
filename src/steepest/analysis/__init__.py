"""Many runs or many estimates, and what they show."""
