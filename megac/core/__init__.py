"""What everything else builds on: tensors and their ops, devices, seeding, masks, and reading and writing files."""
