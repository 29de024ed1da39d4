"""Update rules, schedules and batches."""
