"""The Monte-Carlo method: target, tuning, pilot, plan, failure counts and interval."""
